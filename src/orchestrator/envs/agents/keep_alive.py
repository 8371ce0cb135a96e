"""A call may wait for the model longer than its client waits for a byte, which is 10 minutes in OpenAI's."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from aiohttp import web

QUIET_SECONDS = 20.0


async def respond(http: web.Request, body: Coroutine[Any, Any, bytes], content_type: str) -> web.StreamResponse:
    """A body that takes long is preceded by newlines, which mean nothing in JSON or in a stream of events."""
    response = web.StreamResponse(headers={"Content-Type": content_type})

    async def send_newlines() -> None:
        while True:
            await asyncio.sleep(QUIET_SECONDS)
            await response.prepare(http)
            await response.write(b"\n")

    sender = asyncio.create_task(send_newlines())
    try:
        whole = await body
    except Exception:
        if response.prepared and http.transport:  # too late for a status, so the client is left to ask again
            http.transport.abort()
            return response
        raise
    finally:
        sender.cancel()
        await asyncio.gather(sender, return_exceptions=True)
    if not response.prepared:
        return web.Response(body=whole, content_type=content_type)
    await response.write_eof(whole)
    return response
