// Events that are shared between processes. An opened one is a new event, which does not follow the original.
#include "fake.h"

namespace fake {

FAKE_ENTRY(cuIpcGetEventHandle, 4010, CUipcEventHandle* out, CUevent handle) {
    require(find<Event>(handle)->flags & CU_EVENT_INTERPROCESS);
    *out = {"event"};
}

FAKE_ENTRY(cuIpcOpenEventHandle, 4010, CUevent* out, CUipcEventHandle name) {
    require(!strncmp(name.reserved, "event", sizeof(name.reserved)));
    auto context = current_context();
    auto event = create<Event>();
    event->context = context;
    event->flags = CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING;
    put(out, event->handle);
}

}  // namespace fake
