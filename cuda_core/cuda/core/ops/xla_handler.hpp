// The handler that XLA calls for every operator. It runs on XLA's threads, without Python.
#pragma once

#include "_launch/launch.hpp"
#include "_lifetime/resource.hpp"

#pragma GCC visibility push(default)
namespace cuda_core {

// One call of an operator, with everything fixed but its arrays' addresses. Buffers are numbered as XLA passes them:
// the operands, and then the results.
struct Recipe {
    struct Step {
        CUkernel kernel = nullptr;  // Without one, the step clears `size` bytes of its only buffer.
        size_t size = 0;
        NativeConfig config = {};
        std::vector<char> bytes;
        std::vector<size_t> offsets;                     // Of each argument in `bytes`.
        std::vector<std::pair<size_t, size_t>> buffers;  // The offset of each address in `bytes`, and its buffer.
    };
    std::string name;
    size_t buffer_count = 0;
    std::vector<Step> steps;
    Ref<Resource> uses;
};

// XLA does not say when a compiled function has gone, so a recipe stays for the life of the process.
bool has_recipe(const std::string& digest);
void add_recipe(const std::string& digest, Recipe&& recipe);

// An `XLA_FFI_Handler`. The call's one attribute is the digest of its recipe.
void* handle_xla_call(void* frame) noexcept;
// The same, which XLA may also record in a command buffer. It then runs only once, and so cannot report bounds errors.
void* handle_recordable_xla_call(void* frame) noexcept;

}  // namespace cuda_core
#pragma GCC visibility pop
