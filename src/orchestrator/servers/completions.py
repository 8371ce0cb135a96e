"""The body of a request for completions, with images or without, and reading its reply."""

import base64
import io
import json
import math
import re
import struct
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from orchestrator.rollouts.generation import Completion, ImagePrompt, Sampling, TokenPrompt
from orchestrator.servers.engine import BAD_REPLY, CHECK, ServerError
from shared.errors import InputError
from shared.modeling.vision.files import as_data_url
from shared.rpc.choices import EXPERTS, KEPT_TOKENS, NUM_KEPT, Choices, fault_in_kept_tokens
from shared.rpc.samples import Floats, Ints

Prompts = TokenPrompt | list[list[int]]  # of one request

TOKENS_ROUTE = "/inference/v1/generate"  # the one route of vLLM that takes token ids with images, or gives kept tokens
_HOW_TO_REPORT = {
    EXPERTS: "trainer.routing_replay: {} does not report its routed experts. vLLM on a GPU does with "
    "--enable-return-routed-experts",
    KEPT_TOKENS: "sampling.top_p and sampling.top_k: {} does not report the tokens that it kept. vLLM 0.35 does with "
    "--return-sampling-mask",
}
_NOT_SAMPLED = -9999  # vLLM's stand-in for minus infinity
_OFFSETS = re.compile(rb'"text_offset": ?\[')  # the first field of a choice's `logprobs`
_NUMBERS = re.compile(rb'], ?("token_logprobs": ?\[)')  # the second
_REPEATS = re.compile(rb'], ?"tokens":')  # the third, before `top_logprobs`
_END_OF_LOGPROBS = re.compile(rb']}(?:(, ?"\w+":)|})')  # only with a key after it is it sure to be in no string


class _Entry(msgspec.Struct):
    logprob: float | None


_PromptLogprobs = list[dict[int, _Entry] | None]  # by token id, for each token of the prompt but the first


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None] | None = None
    content: list[_Entry] = []  # in its place, on TOKENS_ROUTE


class _Choice(msgspec.Struct, dict=True):
    """Its numbers move into `arrays` as soon as it is read. The next choice's then reuse their memory, while cached."""

    index: int
    text: str
    finish_reason: str | None
    token_ids: list[int]
    logprobs: _Logprobs | None = None
    prompt_logprobs: _PromptLogprobs | None = None
    routed_experts: str | None = None  # a .npy file in base64
    sampling_mask: list[list[int]] | None = None

    def __post_init__(self) -> None:
        given = self.logprobs or _Logprobs()
        listed = given.token_logprobs or [each.logprob for each in given.content]
        self.arrays: tuple[Ints, Floats] | None = None
        with suppress(struct.error, OverflowError):  # a null, or a number out of range
            self.arrays = _as_array(self.token_ids, "i"), _as_array(listed, "f")
        self.token_ids, self.logprobs = [], None


def _as_array(numbers: list[Any], code: str) -> NDArray[Any]:
    """Four times as fast as numpy does it."""
    return np.frombuffer(struct.Struct(f"{len(numbers)}{code}").pack(*numbers), code)


class _Reply(msgspec.Struct):
    choices: list[_Choice]
    prompt_token_ids: list[int] | None = None  # these two are on TOKENS_ROUTE
    prompt_logprobs: _PromptLogprobs | None = None


_decode_strictly = msgspec.json.Decoder(_Reply).decode


def _decode_reply(raw: bytes) -> _Reply:
    try:
        return _decode_strictly(_without_repeats(raw))
    except msgspec.DecodeError:  # a NaN is no JSON, but it should cost one rollout and not the server
        return msgspec.convert(json.loads(raw), _Reply, str_keys=True)


def _without_repeats(raw: bytes) -> bytes:
    """Most of vLLM's reply says the tokens and their log-probabilities again, and is quicker to cut out than to skip.

    No string can be taken for these keys, since a quote inside one is escaped. Any other layout stays as it is.
    """
    view, start = memoryview(raw), 0
    parts: list[bytes | memoryview] = []
    while offsets := _OFFSETS.match(raw, max(0, raw.find(b'"text_offset":', start))):
        numbers = _NUMBERS.match(raw, raw.find(b"]", offsets.end()))
        repeats = numbers and _REPEATS.match(raw, raw.find(b"]", numbers.end()))
        if not (numbers and repeats and (end := _end_of_repeats(raw, repeats.end()))):
            return raw
        parts += [view[start : offsets.start()], view[numbers.start(1) : repeats.start()]]
        start = end
    return b"".join([*parts, view[start:]])


def _end_of_repeats(raw: bytes, place: int) -> int | None:
    """From bracket to bracket, since one byte is found many times as fast as several."""
    while (place := raw.find(b"]", place + 1)) > 0:
        if found := _END_OF_LOGPROBS.match(raw, place):
            return place if found[1] else None
    return None


def request_body(model: str, prompt: Prompts, sampling: Sampling, salt: str, **more: int) -> dict[str, Any]:
    """One with `token_ids` goes to TOKENS_ROUTE, and any other to /v1/completions."""
    settings = _sampling_params(sampling) | more
    if sampling.is_quantized:
        settings["quantized"] = True
    if EXPERTS in sampling.choices:
        settings["routed_experts_prompt_start"] = sampling.num_routed
    common = {
        "model": model,
        "priority": -1 if sampling.purpose == CHECK else sampling.priority,  # training may wait for a check
        "return_token_ids": True,
        "cache_salt": salt,  # vLLM's prefix cache survives a reload
    }
    if isinstance(prompt, ImagePrompt):
        parts = [{"type": "image_url", "url": as_data_url(image)} for image in prompt.images]
        inputs: dict[str, Any] = {"token_ids": prompt.with_placeholders, "content_parts": parts}
    elif KEPT_TOKENS in sampling.choices:
        inputs = {"token_ids": prompt}
    else:
        return common | {"prompt": prompt, "user": sampling.purpose} | settings
    return common | inputs | {"output_mode": "text", "sampling_params": settings}


def _sampling_params(sampling: Sampling) -> dict[str, Any]:
    """A field that is left out would be filled in from the model's generation_config.json."""
    return {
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
        "logprobs": 0,
    }


def read_reply(raw: bytes, prompt: TokenPrompt, sampling: Sampling, url: str) -> list[Completion]:
    completions, prompt_len = [], len(prompt.token_ids if isinstance(prompt, ImagePrompt) else prompt)
    for choice in _whole_reply(raw, prompt, sampling.n, url).choices:
        completion = _completion(choice, sampling.max_tokens)
        if sampling.choices and not completion.failure:
            _require_choices(choice, sampling, url)
            try:
                completion = replace(completion, choices=_choices(choice, completion.ids, prompt_len, sampling))
            except (ValueError, EOFError, OverflowError) as error:
                completion = replace(completion, failure=f"the server's reply cannot be replayed: {error}")
        completions.append(completion)
    return completions


def _require_choices(choice: _Choice, sampling: Sampling, url: str) -> None:
    for name, sent in ((EXPERTS, choice.routed_experts), (KEPT_TOKENS, choice.sampling_mask)):
        if name in sampling.choices and sent is None:
            raise InputError(f"{_HOW_TO_REPORT[name].format(url)}, as does the `inference` command with this config.")


def _choices(choice: _Choice, ids: Ints, prompt_len: int, sampling: Sampling) -> Choices:
    """Raises ValueError if they do not fit the tokens."""
    found = {}
    if EXPERTS in sampling.choices:
        found[EXPERTS] = experts = np.load(io.BytesIO(base64.b64decode(choice.routed_experts or "")))
        num_rows = prompt_len + len(ids) - 1 - sampling.num_routed
        if experts.ndim != 3 or len(experts) != num_rows:
            raise ValueError(f"it has routed experts of the shape {experts.shape} for {num_rows} tokens")
    if KEPT_TOKENS in sampling.choices:
        found[KEPT_TOKENS] = np.fromiter(chain.from_iterable(choice.sampling_mask or ()), np.int32)
        found[NUM_KEPT] = np.fromiter(map(len, choice.sampling_mask or ()), np.int32)
    if fault := fault_in_kept_tokens(found, ids, math.inf):
        raise ValueError(f"it {fault}")
    return found


def read_scores(raw: bytes, prompt: ImagePrompt | list[list[int]], url: str) -> list[Floats]:
    """For each prompt of a request with `prompt_logprobs`, those of its tokens from the second on."""
    prompts = [prompt.token_ids] if isinstance(prompt, ImagePrompt) else prompt
    reply, scores = _whole_reply(raw, prompt, len(prompts), url), []
    for ids, choice in zip(prompts, reply.choices, strict=True):
        listed = choice.prompt_logprobs or reply.prompt_logprobs or []
        if len(listed) != len(ids):
            raise InputError(f"{url} does not answer with prompt_logprobs, so it cannot score tokens")
        entries = ((each or {}).get(token) for each, token in zip(listed[1:], ids[1:], strict=True))
        scores.append(np.array([each and each.logprob for each in entries], np.float32))  # None becomes NaN
    return scores


def _whole_reply(raw: bytes, prompt: Prompts, num_choices: int, url: str) -> _Reply:
    try:
        reply = _decode_reply(raw)
    except (msgspec.DecodeError, ValueError) as error:
        raise ServerError(f"{url} sent a reply that is no completion with token ids: {error}") from None
    if len(reply.choices) != num_choices or any(each.finish_reason not in ("stop", "length") for each in reply.choices):
        raise ServerError(f"{url} broke off a request")  # a fragment is no answer
    if isinstance(prompt, ImagePrompt) and reply.prompt_token_ids != prompt.token_ids:
        raise InputError(
            f"{url} makes {len(reply.prompt_token_ids or ())} tokens of a prompt with images, and Tandem "
            f"{len(prompt.token_ids)}, or others. Its --mm-processor-kwargs must agree with model.image_args."
        )
    reply.choices.sort(key=lambda choice: choice.index)
    return reply


def _completion(choice: _Choice, max_tokens: int) -> Completion:
    if not choice.arrays:
        return Completion(choice.text, np.empty(0, np.int32), np.empty(0, np.float32), "stop", BAD_REPLY)
    ids, logprobs = choice.arrays
    failure = None
    if not 0 < len(ids) <= max_tokens:
        failure = "the server sent no tokens, or more than were asked for"
    elif len(logprobs) != len(ids) or not (logprobs.min() > _NOT_SAMPLED and logprobs.max() < 1e-3):  # or NaN
        failure = BAD_REPLY
    return Completion(choice.text, ids, logprobs, choice.finish_reason or "", failure)
