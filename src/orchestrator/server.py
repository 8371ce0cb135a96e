"""One OpenAI-compatible server as the orchestrator sees it: completions, and vLLM's control routes."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import httpx2
import msgspec
import numpy as np
import openai

from shared.cli import API_KEY_VARIABLE
from shared.config import Config
from shared.wire import Floats, Ints

RETRY_SECONDS = (0.1, 0.4, 1.6)
_NOT_SAMPLED = -9999  # vLLM's stand-in for minus infinity


class ServerError(Exception):
    """This server cannot work at present. Another may."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class RequestRefused(Exception):
    """No server would take this request."""


@dataclass(frozen=True)
class Sampling:
    n: int
    temperature: float
    max_tokens: int
    seed: int


@dataclass(frozen=True)
class Completion:
    text: str
    ids: Ints
    logprobs: Floats
    finish_reason: str
    failure: str | None


@dataclass(frozen=True)
class Weights:
    version: int
    label: str  # a version alone names no weights, since rewinds and other runs reuse it
    path: Path | None  # None for the model that a server of our own started with


def seed_for(*parts: object) -> int:
    """A request's n samples use the seeds from this one up, so related requests need seeds that lie far apart."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None] | None = None


class _Choice(msgspec.Struct):
    index: int
    text: str
    finish_reason: str | None
    token_ids: list[int]
    logprobs: _Logprobs | None = None


class _Reply(msgspec.Struct):
    choices: list[_Choice]


_decode_reply = msgspec.json.Decoder(_Reply).decode


class Server:
    def __init__(self, url: str, config: Config) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.weights: Weights | None = None  # what it is known to hold; None while it takes no requests
        self.error: ServerError | None = None  # why it is down
        self.load = 0  # rollouts being generated
        self.was_in_service = False
        self.is_paused = False  # by us
        self.is_torn = False  # a reload began and did not end well
        self._model = config.model.name
        self._calls: set[asyncio.Timeout] = set()
        key = os.environ.get(API_KEY_VARIABLE) or "none"
        # vLLM closes an idle connection after 5 s. Control calls have connections of their own, one for each call.
        limits = httpx2.Limits(max_connections=None, keepalive_expiry=3)
        http = openai.DefaultAioHttpClient(limits=limits, trust_env=False)
        self._client = openai.AsyncOpenAI(
            base_url=f"{self.url}/v1", api_key=key, http_client=http, max_retries=0, timeout=None
        )
        connector = aiohttp.TCPConnector(force_close=True)
        self._control = aiohttp.ClientSession(connector=connector, headers={"Authorization": f"Bearer {key}"})

    async def complete(self, prompt: list[int], sampling: Sampling, stop_token_ids: list[int]) -> list[Completion]:
        if self.weights is None:
            raise self.error or ServerError(f"{self.url} holds no weights of this run")
        # A field that is left out would be filled in from the model's generation_config.json.
        body = {
            "model": self._model,
            "prompt": prompt,
            "n": sampling.n,
            "seed": sampling.seed,
            "temperature": sampling.temperature,
            "max_tokens": sampling.max_tokens,
            "top_p": 1.0,
            "top_k": 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stop_token_ids": stop_token_ids,
            "skip_special_tokens": True,
            "logprobs": 0,
            "return_token_ids": True,
            "cache_salt": self.weights.label,  # vLLM's prefix cache survives a reload
        }
        async with self._until_down():
            for delay in RETRY_SECONDS:
                try:
                    return await self._post_completion(body)
                except ServerError as error:
                    if error.status in (401, 403, 404):
                        raise
                await asyncio.sleep(delay)
            return await self._post_completion(body)

    async def _post_completion(self, body: dict[str, Any]) -> list[Completion]:
        try:
            # The raw bytes, since the client's typed reply costs more than all else that happens to a token.
            raw = await self._client.post("/completions", cast_to=bytes, content=msgspec.json.encode(body))
            choices = sorted(_decode_reply(raw).choices, key=lambda choice: choice.index)
        except openai.APIStatusError as error:
            said = f"{self.url} answered {error.status_code}: {error.response.text[:500]}"
            if error.status_code in (400, 413, 422):
                raise RequestRefused(said) from None
            raise ServerError(said, error.status_code) from None
        except (openai.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError) as error:
            raise ServerError(f"{self.url} cannot be reached: {error.__cause__ or error}") from None
        except msgspec.DecodeError as error:
            raise ServerError(f"{self.url} sent a reply that is no completion with token ids: {error}") from None
        if len(choices) != body["n"] or any(choice.finish_reason not in ("stop", "length") for choice in choices):
            raise ServerError(f"{self.url} broke off a request")  # a fragment is no answer
        return [_completion(choice, body["max_tokens"]) for choice in choices]

    async def control(self, method: str, route: str, body: Any = None, *, timeout: float) -> Any:
        try:
            async with self._until_down():
                limit = aiohttp.ClientTimeout(total=timeout)
                async with self._control.request(method, self.url + route, json=body, timeout=limit) as response:
                    text = await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = f"no answer to {route} within {timeout:g} s" if isinstance(error, TimeoutError) else error
            raise ServerError(f"{self.url} cannot be reached: {cause}") from None
        if response.status != 200:
            raise ServerError(f"{self.url} answered {route} with {response.status}: {text[:500]}", response.status)
        try:
            return msgspec.json.decode(text)
        except msgspec.DecodeError:
            return {}

    async def install(self, weights: Weights, timeout: float) -> None:
        """Running requests freeze, and go on with the new weights."""
        if weights.path:
            self.is_paused = True
            await self.control("POST", "/pause?mode=keep", timeout=timeout)
            self.is_torn = True
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(weights.path)}}
            await self.control("POST", "/collective_rpc", reload, timeout=timeout)
            self.is_torn = False
        await self.control("POST", "/update_weight_version", {"new_version": weights.label}, timeout=timeout)
        await self.unpause(timeout)
        self.weights, self.error, self.was_in_service = weights, None, True

    async def unpause(self, timeout: float) -> None:
        if self.is_paused and not self.is_torn:
            await self.control("POST", "/resume", timeout=timeout)
            self.is_paused = False

    def mark_down(self, error: ServerError) -> None:
        """Take it out of service and end the calls that wait on it."""
        self.weights, self.error = None, self.error or error
        for call in self._calls:
            if not call.expired():
                call.reschedule(0)

    async def close(self) -> None:
        await self._client.close()
        await self._control.close()

    @asynccontextmanager
    async def _until_down(self) -> AsyncIterator[None]:
        call = asyncio.timeout(None)
        try:
            async with call:
                self._calls.add(call)
                yield
        except TimeoutError:
            if call.expired():
                raise ServerError(str(self.error)) from None
            raise
        finally:
            self._calls.discard(call)


def _completion(choice: _Choice, max_tokens: int) -> Completion:
    ids = np.array(choice.token_ids, np.int32)
    logprobs = np.array((choice.logprobs and choice.logprobs.token_logprobs) or [], np.float32)  # null becomes NaN
    failure = None
    if not 0 < len(ids) <= max_tokens:
        failure = "the server sent no tokens, or more than were asked for"
    elif len(logprobs) != len(ids) or not ((logprobs > _NOT_SAMPLED) & (logprobs < 1e-3)).all():
        failure = "the server sent missing or invalid log-probabilities"
    return Completion(choice.text, ids, logprobs, choice.finish_reason or "", failure)
