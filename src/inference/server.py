"""The embedded server: the engine behind the routes of vLLM that Tandem uses."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import numpy as np
from aiohttp import web
from transformers import AutoTokenizer

from inference.engine import Engine
from inference.requests import AdapterRequest, CompletionRequest, LabelRequest, ReloadRequest
from inference.sequences import Sequence
from shared.config import Config
from shared.errors import InputError
from shared.modeling.architecture import stop_token_ids
from shared.runtime.cores import CoreShare
from shared.runtime.logs import log

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Server:
    """The HTTP side. It runs the engine on one thread, and holds requests while paused or asleep."""

    def __init__(self, config: Config, cores: CoreShare | None = None) -> None:
        self._model = config.model
        self._engine = Engine(config, cores)
        self._tokenizer = AutoTokenizer.from_pretrained(config.model.name)
        self._eos_tokens = stop_token_ids(config.model, self._tokenizer)
        self._thread = ThreadPoolExecutor(1)  # every call to the engine, one after the other
        self._unfinished: dict[Sequence, asyncio.Event] = {}
        self._wake_up = asyncio.Event()
        self._is_paused = False
        self._asleep: set[str] = set()  # of "weights" and "kv_cache"
        self.label = "default"
        self.app = app = web.Application(middlewares=[_errors_as_json], client_max_size=64 << 20)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/pause", self._pause)
        app.router.add_post("/resume", self._resume)
        app.router.add_post("/collective_rpc", self._reload)
        app.router.add_post("/update_weight_version", self._relabel)
        app.router.add_get("/health", _report(dict))
        app.router.add_get("/is_paused", _report(lambda: {"is_paused": self._is_paused}))
        app.router.add_get("/weight_info", _report(lambda: {"weight_version": self.label}))
        app.router.add_get("/v1/models", _report(self._models))
        app.router.add_post("/sleep", self._sleep)
        app.router.add_post("/wake_up", self._wake)
        app.router.add_get("/is_sleeping", _report(lambda: {"is_sleeping": bool(self._asleep)}))
        app.router.add_post("/v1/load_lora_adapter", self._load_adapter)
        app.router.add_post("/v1/unload_lora_adapter", self._unload_adapter)

    async def serve(self, host: str, port: int) -> None:
        runner = web.AppRunner(self.app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, host, port, backlog=4096).start()
            except OSError as error:
                raise InputError(f"inference.port: {error.strerror}") from None
            log.info(f"Serving {self._model.name} on http://{host}:{runner.addresses[0][1]}")
            await self._generate()
        finally:
            await runner.cleanup()

    async def _generate(self) -> None:
        while True:
            while self._is_paused or self._asleep or not (self._engine.waiting or self._engine.running):
                self._wake_up.clear()
                await self._wake_up.wait()
            for sequence in await self._on_engine(self._engine.step):
                if finished := self._unfinished.get(sequence):
                    finished.set()

    def _on_engine(self, call: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().run_in_executor(self._thread, call, *args)

    async def _complete(self, http: web.Request) -> web.Response:
        request = msgspec.json.decode(await http.read(), type=CompletionRequest)
        if request.model not in (self._model.name, *self._engine.adapters.names):
            return _error(404, f"The model `{request.model}` does not exist.")
        sequences = self._sequences(request)
        events = {sequence: asyncio.Event() for sequence in sequences}
        self._unfinished |= events
        self._engine.waiting.extend(sequences)
        self._wake_up.set()
        try:
            for finished in events.values():
                await finished.wait()
        finally:
            for sequence in sequences:  # a client that hangs up cancels its request
                sequence.finish_reason = sequence.finish_reason or "abort"
                del self._unfinished[sequence]
        choices = [self._choice(index, sequence, request) for index, sequence in enumerate(sequences)]
        head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion", "created": int(time.time())}
        return _json(head | {"model": request.model, "choices": choices})

    def _sequences(self, request: CompletionRequest) -> list[Sequence]:
        room = self._model.seq_len - len(request.prompt)
        if room < 1:
            raise ValueError(f"A prompt of {len(request.prompt)} tokens fills the context of {self._model.seq_len}.")
        if min(request.prompt) < 0 or max(request.prompt) >= self._engine.vocab_size:
            raise ValueError(f"The prompt has a token id outside the vocabulary of {self._engine.vocab_size}.")
        stop_tokens = frozenset(request.stop_token_ids + ([] if request.ignore_eos else self._eos_tokens))
        max_tokens = min(room, request.max_tokens or room)
        seeds = [None if request.seed is None else (request.seed + index) % 2**64 for index in range(request.n)]
        adapter = None if request.model == self._model.name else self._engine.adapters.names[request.model]
        rest = request.cache_salt, adapter, max(0, request.top_k), request.top_p
        return [
            Sequence(request.prompt, max_tokens, request.temperature, stop_tokens, stream, *rest)
            for stream in map(np.random.default_rng, seeds)
        ]

    def _choice(self, index: int, sequence: Sequence, request: CompletionRequest) -> dict[str, Any]:
        shown = sequence.completion[: -1 if sequence.finish_reason == "stop" else None]
        return {
            "index": index,
            "text": self._tokenizer.decode(shown, skip_special_tokens=request.skip_special_tokens),
            "finish_reason": sequence.finish_reason,
            "prompt_token_ids": sequence.prompt,
            "token_ids": sequence.completion,
            "logprobs": {"token_logprobs": sequence.logprobs},
        }

    async def _pause(self, http: web.Request) -> web.Response:
        _require_keep_mode(http)
        self._is_paused = True
        await self._on_engine(lambda: None)  # the step under way ends first
        return _json({"status": "paused"})

    async def _resume(self, http: web.Request) -> web.Response:
        self._is_paused = False
        self._wake_up.set()
        return _json({"status": "resumed"})

    async def _reload(self, http: web.Request) -> web.Response:
        request = msgspec.json.decode(await http.read(), type=ReloadRequest)
        try:
            await self._on_engine(self._engine.reload, request.kwargs["weights_path"])
        except Exception as error:
            log.exception("The reload failed")
            return _error(500, f"Cannot reload the weights: {error}")
        log.info(f"Loaded {request.kwargs['weights_path']}")
        return _json({"results": [None]})

    async def _sleep(self, http: web.Request) -> web.Response:
        _require_keep_mode(http)
        self._asleep = {"weights", "kv_cache"}
        await self._on_engine(self._engine.sleep)
        return _json({"status": "sleeping"})

    async def _wake(self, http: web.Request) -> web.Response:
        tags = set(http.query.getall("tags", self._asleep))
        if "weights" in tags:
            await self._on_engine(self._engine.wake)
        self._asleep -= tags
        self._wake_up.set()
        return _json({"status": "sleeping" if self._asleep else "awake"})

    async def _load_adapter(self, http: web.Request) -> web.Response:
        request = msgspec.json.decode(await http.read(), type=AdapterRequest)
        if request.lora_name in (self._model.name, *self._engine.adapters.names):
            raise ValueError(f"The name {request.lora_name} is taken.")
        try:
            await self._on_engine(self._engine.adapters.load, request.lora_name, request.lora_path)
        except FileNotFoundError as error:
            return _error(404, str(error))
        return web.Response(text="Success")

    async def _unload_adapter(self, http: web.Request) -> web.Response:
        name = msgspec.json.decode(await http.read(), type=AdapterRequest).lora_name
        if name not in self._engine.adapters.names:
            return _error(404, f"There is no adapter {name}.")
        await self._on_engine(self._engine.adapters.unload, name)
        return web.Response(text="Success")

    def _models(self) -> dict[str, Any]:
        name = self._model.name
        cards = [{"id": name, "root": name, "parent": None, "max_model_len": self._model.seq_len}]
        cards += [{"id": adapter, "parent": name} for adapter in list(self._engine.adapters.names)]
        return {"object": "list", "data": [card | {"object": "model"} for card in cards]}

    async def _relabel(self, http: web.Request) -> web.Response:
        self.label = msgspec.json.decode(await http.read(), type=LabelRequest).new_version
        return _json({"success": True, "new_version": self.label})


def _require_keep_mode(http: web.Request) -> None:
    if http.query.get("mode") != "keep":
        raise ValueError(f"This server knows {http.path} only with ?mode=keep.")


def _json(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def _error(status: int, message: str) -> web.Response:
    kind = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}[status]
    return _json({"error": {"message": message, "type": kind, "param": None, "code": status}}, status)


def _report(body: Callable[[], Any]) -> Handler:
    async def handle(http: web.Request) -> web.Response:
        return _json(body())

    return handle


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (ValueError, msgspec.DecodeError) as error:
        return _error(400, str(error))
