"""`await stream` and `await event`."""

import asyncio
from typing import Protocol


class Pollable(Protocol):
    @property
    def is_done(self) -> bool: ...


async def until_done(event: Pollable) -> None:
    # Polling, unlike a host callback, sees a failed context, costs the stream nothing, and can be cancelled.
    delay = 0.0
    while not event.is_done:
        await asyncio.sleep(delay)
        delay = min(delay * 1.2 + 2e-5, 5e-3)
