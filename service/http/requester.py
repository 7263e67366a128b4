"""The caller of a route that submits or cancels jobs."""

from collections.abc import AsyncIterator
from typing import Annotated

import anyio
from fastapi import Depends, Request

from gemmsmith.service.http import access
from gemmsmith.service.store.tokens import Caller
from gemmsmith.tuner.errors import Busy

# Such a request waits for the queue's lock with a thread and a connection. So few may that reads always find both.
AT_ONCE = 4
WAIT_S = 30


async def _requester(request: Request) -> AsyncIterator[Caller]:
    caller = access.demand(request, "tune")
    slots: anyio.Semaphore = request.app.state.queue_slots
    try:
        with anyio.fail_after(WAIT_S):
            await slots.acquire()
    except TimeoutError:
        raise Busy("other requests are changing the queue; try again") from None
    try:
        yield caller
    finally:
        slots.release()


Requester = Annotated[Caller, Depends(_requester)]  # name it last, so that no slot is held while a form is read
