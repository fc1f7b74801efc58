"""Flushes on ASGI shutdown, because uvicorn exits on SIGTERM without running `atexit`."""

from collections.abc import Awaitable, Callable
from typing import Any

from asgiref.sync import sync_to_async

# Lazy, because a project's asgi.py imports this module before Django is set up.
lazy from midaz_streaming.outbox.process import close_relays

type Application = Callable[[Any, Any, Any], Awaitable[None]]


def with_lifespan(application: Application) -> Application:
    """Return an ASGI application that sends this process's remaining events at shutdown.

    Args:
        application: Django's ASGI application, which has no lifespan support.
    """

    async def handle_scope(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "lifespan":
            await application(scope, receive, send)
            return
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await sync_to_async(close_relays)()
        await send({"type": "lifespan.shutdown.complete"})

    return handle_scope
