#include "xla_handler.hpp"

#include <map>
#include <string_view>

#include "_lifetime/faults.hpp"

namespace cuda_core {
namespace {

// The part of XLA's C interface for foreign functions that we use, as version 0.1 lays it out. Later versions add
// fields only at the ends of structs.
namespace xla {

struct Extension;
struct Header {
    size_t struct_size;
    Extension* extension;
};
struct Version : Header {
    int major, minor;
};
struct Metadata {
    size_t struct_size;
    Version version;
    uint32_t traits;
    static constexpr uint32_t suits_command_buffers = 1;
};
struct Extension {
    size_t struct_size;
    enum : int { asks_for_metadata = 1 } type;
    Extension* next;
    Metadata* metadata;
};
struct NewError : Header {
    const char* message;
    enum : int { not_found = 5, out_of_range = 11, internal = 13 } code;
};
struct StreamQuery : Header {
    void* context;
    CUstream stream;
};
struct Api : Header {
    Version version;
    const void* internal;
    void* (*new_error)(NewError*);
    const void* others[3];
    void* (*get_stream)(StreamQuery*);
};
struct Buffer : Header {
    int dtype;
    void* data;
};
struct Buffers : Header {
    int64_t count;
    int* types;
    Buffer** items;
};
struct Text {
    const char* data;
    size_t size;
};
struct Attributes : Header {
    int64_t count;
    enum Type : int { text = 4 } * types;
    Text **names, **values;
};
struct Frame : Header {
    const Api* api;
    void* context;
    int stage;
    Buffers operands, results;
    Attributes attributes;
};

}  // namespace xla

auto& recipes = *new std::map<std::string, const Recipe*, std::less<>>;
SpinLock recipes_lock;

const Recipe* find_recipe(std::string_view digest) {
    std::lock_guard guard(recipes_lock);
    const auto found = recipes.find(digest);
    return found == recipes.end() ? nullptr : found->second;
}

CUresult queue(const Recipe::Step& step, const xla::Frame& frame, CUstream stream) {
    auto address_of = [&](size_t buffer) {
        const size_t operands = frame.operands.count;
        return (buffer < operands ? frame.operands.items[buffer] : frame.results.items[buffer - operands])->data;
    };
    if (!step.kernel)
        return driver.cuMemsetD8Async(CUdeviceptr(address_of(step.buffers[0].second)), 0, step.size, stream);
    ArgumentBuffer packed;
    packed.reserve(step.offsets.size(), step.bytes.size());
    std::copy(step.bytes.begin(), step.bytes.end(), packed.bytes);
    for (size_t i = 0; i < step.offsets.size(); ++i) packed.pointers[i] = packed.bytes + step.offsets[i];
    for (const auto& [offset, buffer] : step.buffers) {
        const void* address = address_of(buffer);
        std::memcpy(packed.bytes + offset, &address, sizeof(address));
    }
    CUlaunchConfig config = step.config;
    config.hStream = stream;
    config.attrs = const_cast<CUlaunchAttribute*>(step.config.storage);
    return driver.cuLaunchKernelEx(&config, reinterpret_cast<CUfunction>(step.kernel), packed.pointers, nullptr);
}

void* fail(const xla::Frame& frame, decltype(xla::NewError::code) code, const std::string& message) {
    xla::NewError error{{sizeof(error), nullptr}, message.c_str(), code};
    return frame.api->new_error(&error);
}

}  // namespace

bool has_recipe(const std::string& digest) { return find_recipe(digest); }

void add_recipe(const std::string& digest, Recipe&& recipe) {
    auto kept = std::make_unique<Recipe>(std::move(recipe));
    std::lock_guard guard(recipes_lock);
    if (recipes.try_emplace(digest, kept.get()).second) kept.release();
}

void* handle_xla_call(void* call) noexcept {
    const auto& frame = *static_cast<const xla::Frame*>(call);
    if (frame.extension && frame.extension->type == xla::Extension::asks_for_metadata) {
        frame.extension->metadata->version = {{sizeof(xla::Version), nullptr}, 0, 1};
        frame.extension->metadata->traits = 0;
        return nullptr;
    }
    const xla::Attributes& attributes = frame.attributes;
    const Recipe* recipe = nullptr;
    if (attributes.count == 1 && attributes.types[0] == xla::Attributes::text) {
        recipe = find_recipe({attributes.values[0]->data, attributes.values[0]->size});
    }
    if (!recipe || recipe->buffer_count != size_t(frame.operands.count + frame.results.count)) {
        return fail(frame, xla::NewError::not_found,
                    "A cuda.core operator must be traced in the process that runs it.");
    }
    if (const std::string fault = take_unwatched_fault(); !fault.empty()) {
        return fail(frame, xla::NewError::out_of_range, "IndexError in an earlier kernel: " + fault);
    }
    xla::StreamQuery query{{sizeof(query), nullptr}, frame.context, nullptr};
    if (void* error = frame.api->get_stream(&query)) return error;
    for (const Recipe::Step& step : recipe->steps) {
        if (const CUresult status = queue(step, frame, query.stream)) {
            return fail(frame, xla::NewError::internal,
                        recipe->name + " could not be launched: " + status_name(status));
        }
    }
    return nullptr;
}

void* handle_recordable_xla_call(void* call) noexcept {
    void* error = handle_xla_call(call);
    const xla::Extension* extension = static_cast<const xla::Frame*>(call)->extension;
    if (extension && extension->type == xla::Extension::asks_for_metadata) {
        extension->metadata->traits = xla::Metadata::suits_command_buffers;
    }
    return error;
}

}  // namespace cuda_core
