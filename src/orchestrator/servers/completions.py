"""The body of a request to /v1/completions, and reading its reply."""

import json
import struct
from typing import Any

import msgspec
import numpy as np

from orchestrator.servers.engine import BAD_REPLY, CHECK, Completion, Sampling, ServerError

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


_decode_strictly = msgspec.json.Decoder(_Reply).decode


def _decode_reply(raw: bytes) -> _Reply:
    try:
        return _decode_strictly(raw)
    except msgspec.DecodeError:  # a NaN is no JSON, but it should cost one rollout and not the server
        return msgspec.convert(json.loads(raw), _Reply)


def request_body(model: str, prompt: list[int], sampling: Sampling, salt: str) -> dict[str, Any]:
    """A field that is left out would be filled in from the model's generation_config.json."""
    return {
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
        "stop": sampling.stop,
        "stop_token_ids": sampling.stop_token_ids,
        "skip_special_tokens": False,  # think tags can be special. The stop token is left out all the same.
        "spaces_between_special_tokens": False,
        "user": sampling.purpose,
        "priority": -1 if sampling.purpose == CHECK else 0,  # training may wait for a check, so it goes first
        "logprobs": 0,
        "return_token_ids": True,
        "cache_salt": salt,  # vLLM's prefix cache survives a reload
    }


def read_reply(raw: bytes, sampling: Sampling, url: str) -> list[Completion]:
    try:
        choices = sorted(_decode_reply(raw).choices, key=lambda choice: choice.index)
    except (msgspec.DecodeError, ValueError) as error:
        raise ServerError(f"{url} sent a reply that is no completion with token ids: {error}") from None
    if len(choices) != sampling.n or any(choice.finish_reason not in ("stop", "length") for choice in choices):
        raise ServerError(f"{url} broke off a request")  # a fragment is no answer
    return [_completion(choice, sampling.max_tokens) for choice in choices]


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
