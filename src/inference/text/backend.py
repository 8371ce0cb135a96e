"""/v1/completions, with vLLM's names and defaults."""

import time
import uuid
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from aiohttp import web
from transformers import AutoTokenizer

from inference.text.engine import Engine
from inference.text.sequences import Sequence
from shared.config import Config
from shared.modeling.architecture import stop_token_ids
from shared.runtime.cores import CoreShare


class CompletionRequest(msgspec.Struct):
    """For /v1/completions."""

    model: str
    prompt: Annotated[list[int], msgspec.Meta(min_length=1)]
    n: Annotated[int, msgspec.Meta(ge=1, le=16384)] = 1
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = 16
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] = 1.0
    top_k: Annotated[int, msgspec.Meta(ge=-1)] = 0
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    seed: int | None = None
    stop: list[Annotated[str, msgspec.Meta(min_length=1)]] | None = None
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str | None = None
    priority: int = 0
    # What this server cannot do is refused, never ignored.
    stream: Literal[False] = False
    min_p: Annotated[float, msgspec.Meta(ge=0, le=0)] = 0.0
    repetition_penalty: Annotated[float, msgspec.Meta(ge=1, le=1)] = 1.0
    presence_penalty: Annotated[float, msgspec.Meta(ge=0, le=0)] = 0.0
    frequency_penalty: Annotated[float, msgspec.Meta(ge=0, le=0)] = 0.0


class TextBackend:
    """Serves a language model."""

    route = "/v1/completions"
    request_type: type[Any] = CompletionRequest

    def __init__(self, config: Config, cores: CoreShare | None) -> None:
        self.engine = Engine(config, cores)
        self._model = config.model
        self._tokenizer = AutoTokenizer.from_pretrained(config.model.name)
        self._eos_tokens = stop_token_ids(config.model, self._tokenizer)

    def jobs(self, request: CompletionRequest, adapter: str | None) -> list[Sequence]:
        room = self._model.seq_len - len(request.prompt)
        if room < 1:
            raise ValueError(f"A prompt of {len(request.prompt)} tokens fills the context of {self._model.seq_len}.")
        if min(request.prompt) < 0 or max(request.prompt) >= self.engine.vocab_size:
            raise ValueError(f"The prompt has a token id outside the vocabulary of {self.engine.vocab_size}.")
        stop_tokens = frozenset(request.stop_token_ids + ([] if request.ignore_eos else self._eos_tokens))
        max_tokens = min(room, request.max_tokens or room)
        seeds = [None if request.seed is None else (request.seed + index) % 2**64 for index in range(request.n)]
        rest = request.cache_salt, adapter, max(0, request.top_k), request.top_p, request.priority < 0
        spells_a_stop = partial(self._spells_a_stop, request) if request.stop else None
        return [
            Sequence(request.prompt, max_tokens, request.temperature, stop_tokens, stream, *rest, spells_a_stop)
            for stream in map(np.random.default_rng, seeds)
        ]

    async def reply(self, request: CompletionRequest, jobs: list[Sequence]) -> web.Response:
        choices = [self._choice(index, sequence, request) for index, sequence in enumerate(jobs)]
        head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion", "created": int(time.time())}
        body = msgspec.json.encode(head | {"model": request.model, "choices": choices})
        return web.Response(body=body, content_type="application/json")

    def _spells_a_stop(self, request: CompletionRequest, completion: list[int]) -> bool:
        assert request.stop
        tail = completion[-1 - max(len(stop.encode()) for stop in request.stop) :]  # a token has at least one byte
        text = self._tokenizer.decode(tail, skip_special_tokens=request.skip_special_tokens)
        return any(stop in text for stop in request.stop)

    def _choice(self, index: int, sequence: Sequence, request: CompletionRequest) -> dict[str, Any]:
        shown = sequence.completion[: -1 if sequence.stop_tokens.intersection(sequence.completion[-1:]) else None]
        text = str(self._tokenizer.decode(shown, skip_special_tokens=request.skip_special_tokens))
        return {
            "index": index,
            "text": text[: min((text.index(stop) for stop in request.stop or () if stop in text), default=None)],
            "finish_reason": sequence.finish_reason,
            "prompt_token_ids": sequence.prompt,
            "token_ids": sequence.completion,
            "logprobs": {"token_logprobs": sequence.logprobs},
        }
