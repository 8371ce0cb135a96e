"""HTTP to one server: the `openai` client for completions, and plain requests for all else."""

import base64
import os
from types import MappingProxyType
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import aiohttp
import httpx2
import msgspec
import openai

from orchestrator.servers.engine import ServerError
from shared.config.cli import API_KEY_VARIABLE
from shared.errors import InputError
from shared.runtime.spool import Bytes, Spool

_ROUTE = "/v1/completions"


class _OverSession(httpx2.AsyncClient):
    """For the `openai` client. The session sees to logins, redirects and cookies, which httpx would do again.

    The client's own aiohttp transport also reads a reply in pieces of 16 KB.
    """

    def __init__(self, session: aiohttp.ClientSession) -> None:
        super().__init__(transport=httpx2.AsyncBaseTransport())
        self._session = session

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        try:
            async with self._session.request(request.method, str(request.url), data=request.content) as reply:
                return httpx2.Response(reply.status, content=await reply.read(), request=request)
        except aiohttp.ClientError as error:
            raise httpx2.TransportError(str(error)) from error


class _WithoutHeaders(openai.AsyncOpenAI):
    """The session has the headers. The client's would pass OPENAI_* variables on to a server that is not OpenAI's."""

    default_headers: Any = MappingProxyType({})


class HttpClient:
    """Its requests return the body of a 200, and raise ServerError for all else. None is retried here."""

    def __init__(self, url: str, key: str | None = None) -> None:
        """A `user:password@` in the URL goes in place of the key, and is no part of `self.url`, which is shown."""
        login = urlsplit(url).netloc.rpartition("@")[0]
        self.url = (url.replace(f"{login}@", "", 1) if login else url).rstrip("/").removesuffix("/v1")
        authorization = f"Bearer {key or os.environ.get(API_KEY_VARIABLE) or 'none'}"
        if login:
            user, _, password = login.partition(":")
            authorization = f"Basic {base64.b64encode(unquote_to_bytes(f'{user}:{password}')).decode()}"
        if not authorization.isprintable():
            raise InputError(f"the API key for {self.url} has a line break or another control character: remove it.")
        self._session = aiohttp.ClientSession(
            # With no limit, a control call never queues behind requests. vLLM closes an idle connection after 5 s.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            headers={"Authorization": authorization, "Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(total=None),
            read_bufsize=1 << 20,
        )
        http = _OverSession(self._session)
        self._openai = _WithoutHeaders(base_url=self.url, api_key="none", max_retries=0, http_client=http)

    async def complete(self, body: Any) -> bytes:
        """The reply is raw: the client's typed one would have an object for each token's log-probability."""
        try:
            reply = await self._openai.post(
                self.url + _ROUTE, cast_to=httpx2.Response, content=msgspec.json.encode(body)
            )
        except openai.APIStatusError as error:
            reply = error.response
        except openai.APIConnectionError as error:
            raise ServerError(f"{self.url} cannot be reached: {error.__cause__}") from None
        return self._body_of(_ROUTE, reply.status_code, reply.content)

    async def request(self, method: str, route: str, body: Any = None) -> bytes:
        """With JSON for a body."""
        return await self.upload(method, route, None if body is None else msgspec.json.encode(body), {})

    async def post_into(self, spool: Spool, route: str, body: Any) -> Bytes:
        """For a large reply, which goes into the spool as it arrives. Little of it is ever in memory."""
        data = msgspec.json.encode(body)
        try:
            async with self._session.post(self.url + route, data=data, read_bufsize=1 << 16) as reply:
                size = 0 if "Content-Encoding" in reply.headers else reply.content_length
                if reply.status != 200 or not size:  # a proxy may not say how long it is
                    return spool.join([self._body_of(route, reply.status, await reply.read())])
                slot = spool.reserve(size)
                async for chunk in reply.content.iter_any():
                    slot.write(chunk)
                return slot.view
        except aiohttp.ClientError as error:
            raise ServerError(f"{self.url} cannot be reached: {error}") from None

    async def upload(self, method: str, route: str, body: Any, headers: dict[str, str]) -> bytes:
        """`body` is bytes, or an asynchronous iterator of them."""
        try:
            async with self._session.request(method, self.url + route, data=body, headers=headers) as reply:
                return self._body_of(route, reply.status, await reply.read())
        except aiohttp.ClientError as error:
            raise ServerError(f"{self.url} cannot be reached: {error}") from None

    async def close(self) -> None:
        await self._openai.close()
        await self._session.close()

    def _body_of(self, route: str, status: int, content: bytes) -> bytes:
        if status != 200:
            said = content[:500].decode(errors="replace")
            raise ServerError(f"{self.url} answered {route} with {status}: {said}", status)
        return content
