"""The check of the API key. vLLM's own leaves out the routes that pause it and replace its weights.

vLLM imports this file through `--middleware`, perhaps in another environment, so it uses only the standard library.
"""

import hmac
import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

REFUSAL = json.dumps(
    {"error": {"message": "This server needs its API key.", "type": "AuthenticationError", "param": None, "code": 401}}
).encode()


def is_allowed(key: str, path: str, authorization: bytes) -> bool:
    scheme, _, given = authorization.partition(b" ")
    return path == "/health" or (scheme.lower() == b"bearer" and hmac.compare_digest(given, os.fsencode(key)))


class KeyCheck:
    """`is_allowed` as ASGI middleware."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app, self._key = app, os.environ["VLLM_API_KEY"]

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Callable[[Any], Awaitable[None]]) -> None:
        authorization = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or is_allowed(self._key, scope["path"], authorization):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json"), (b"www-authenticate", b"Bearer")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": REFUSAL})
