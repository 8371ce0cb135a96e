"""HTTP to one server: completions through the openai client, and vLLM's control routes."""

import os
from typing import Any

import aiohttp
import httpx2
import msgspec
import numpy as np
import openai

from orchestrator.servers.connection import BAD_REPLY, Completion, Connection, RequestRefused, Sampling, ServerError
from shared.cli import API_KEY_VARIABLE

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
        # vLLM closes an idle connection after 5 s. Control calls have connections of their own, one for each call.
        limits = httpx2.Limits(max_connections=0, keepalive_expiry=3)  # 0 is no limit; None would be 100
        http = openai.DefaultAioHttpClient(limits=limits, trust_env=False)
        self._client = openai.AsyncOpenAI(
            base_url=f"{self.url}/v1", api_key=key, http_client=http, max_retries=0, timeout=None
        )
        connector = aiohttp.TCPConnector(force_close=True)
        self._control = aiohttp.ClientSession(connector=connector, headers={"Authorization": f"Bearer {key}"})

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
        if len(choices) != sampling.n or any(choice.finish_reason not in ("stop", "length") for choice in choices):
            raise ServerError(f"{self.url} broke off a request")  # a fragment is no answer
        return [_completion(choice, sampling.max_tokens) for choice in choices]

    async def _call(self, method: str, route: str, body: Any, timeout: float) -> Any:
        try:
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

    async def close(self) -> None:
        await self._client.close()
        await self._control.close()


def _completion(choice: _Choice, max_tokens: int) -> Completion:
    ids = np.array(choice.token_ids, np.int32)
    logprobs = np.array((choice.logprobs and choice.logprobs.token_logprobs) or [], np.float32)  # null becomes NaN
    failure = None
    if not 0 < len(ids) <= max_tokens:
        failure = "the server sent no tokens, or more than were asked for"
    elif len(logprobs) != len(ids) or not ((logprobs > _NOT_SAMPLED) & (logprobs < 1e-3)).all():
        failure = BAD_REPLY
    return Completion(choice.text, ids, logprobs, choice.finish_reason or "", failure)
