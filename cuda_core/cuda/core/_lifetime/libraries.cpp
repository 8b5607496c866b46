#include "libraries.hpp"

namespace cuda_core {

LibraryHooks library_hooks;

std::vector<StreamRef> library_streams(const ContextRef& context) {
    std::vector<CUstream> handles;
    std::vector<StreamRef> streams;
    if (library_hooks.list_streams) with_python([&] { library_hooks.list_streams(context->device, &handles); });
    for (CUstream handle : handles) {
        StreamRef stream;
        if (borrow_stream(handle, nullptr, stream)) continue;
        streams.push_back(stream->context ? stream : default_stream(stream->handle, context));
    }
    return streams;
}

}  // namespace cuda_core
