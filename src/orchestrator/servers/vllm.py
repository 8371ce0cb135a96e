"""HTTP to one server: OpenAI's completions route, and vLLM's control routes."""

import os
import struct
from typing import Any

import aiohttp
import msgspec
import numpy as np

from orchestrator.servers.engine import BAD_REPLY, Completion, Connection, RequestRefused, Sampling, ServerError
from shared.config.cli import API_KEY_VARIABLE

_NOT_SAMPLED = -9999  # vLLM's stand-in for minus infinity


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


class HttpConnection(Connection):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        key = os.environ.get(API_KEY_VARIABLE) or "none"
        self._session = aiohttp.ClientSession(
            # With no limit, a control call never queues behind requests. vLLM closes an idle connection after 5 s.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            headers={"Authorization": f"Bearer {key}", "Content-Type": "application/json"},
            read_bufsize=1 << 20,
        )

    async def _complete(self, model: str, salt: str, prompt: list[int], sampling: Sampling) -> list[Completion]:
        # A field that is left out would be filled in from the model's generation_config.json.
        body = {
            "model": model,
            "prompt": prompt,
            "n": sampling.n,
            "seed": sampling.seed,
            "temperature": sampling.temperature,
            "max_tokens": sampling.max_tokens,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stop_token_ids": sampling.stop_token_ids,
            "skip_special_tokens": True,
            "user": sampling.purpose,
            "logprobs": 0,
            "return_token_ids": True,
            "cache_salt": salt,  # vLLM's prefix cache survives a reload
        }
        try:
            raw = await self._request("POST", "/v1/completions", body, None)
            choices = sorted(_decode_reply(raw).choices, key=lambda choice: choice.index)
        except ServerError as error:
            raise RequestRefused(str(error)) if error.status in (400, 413, 422) else error from None
        except msgspec.DecodeError as error:
            raise ServerError(f"{self.url} sent a reply that is no completion with token ids: {error}") from None
        if len(choices) != sampling.n or any(choice.finish_reason not in ("stop", "length") for choice in choices):
            raise ServerError(f"{self.url} broke off a request")  # a fragment is no answer
        return [_completion(choice, sampling.max_tokens) for choice in choices]

    async def _call(self, method: str, route: str, body: Any, timeout: float) -> Any:
        try:
            return msgspec.json.decode(await self._request(method, route, body, timeout))
        except (msgspec.DecodeError, UnicodeDecodeError):  # some routes answer in plain text
            return {}

    async def _request(self, method: str, route: str, body: Any, timeout: float | None) -> bytes:
        data, limit = None if body is None else msgspec.json.encode(body), aiohttp.ClientTimeout(total=timeout)
        try:
            async with self._session.request(method, self.url + route, data=data, timeout=limit) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = (
                f"no answer to {route} within {timeout:g} s" if timeout and isinstance(error, TimeoutError) else error
            )
            raise ServerError(f"{self.url} cannot be reached: {cause}") from None
        if response.status != 200:
            said = content[:500].decode(errors="replace")
            raise ServerError(f"{self.url} answered {route} with {response.status}: {said}", response.status)
        return content

    async def close(self) -> None:
        await self._session.close()


def _completion(choice: _Choice, max_tokens: int) -> Completion:
    listed = (choice.logprobs and choice.logprobs.token_logprobs) or []
    try:  # struct turns a list into an array four times as fast as numpy does
        ids = np.frombuffer(struct.pack(f"{len(choice.token_ids)}i", *choice.token_ids), np.int32)
        logprobs = np.frombuffer(struct.pack(f"{len(listed)}f", *listed), np.float32)
    except (struct.error, OverflowError):  # a null, or a number out of range
        return Completion(choice.text, np.empty(0, np.int32), np.empty(0, np.float32), "stop", BAD_REPLY)
    failure = None
    if not 0 < len(ids) <= max_tokens:
        failure = "the server sent no tokens, or more than were asked for"
    elif len(logprobs) != len(ids) or not ((logprobs > _NOT_SAMPLED) & (logprobs < 1e-3)).all():
        failure = BAD_REPLY
    return Completion(choice.text, ids, logprobs, choice.finish_reason or "", failure)
