"""The engines behind vLLM's routes, which the embedded server has too."""

import asyncio
import math
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.rollouts.generation import Completion, Sampling, TokenPrompt
from orchestrator.servers import engine as engines
from orchestrator.servers.completions import TOKENS_ROUTE, read_reply, request_body
from orchestrator.servers.engine import CHECK, ONE_TOKEN, Activity, Part, ServerError, Settings
from orchestrator.servers.http import HttpClient
from orchestrator.servers.upload import Receiving, Upload
from shared.config.cli import API_KEY_VARIABLE
from shared.config.inference import SERVERS_QUANTIZATION
from shared.errors import InputError
from shared.modeling.architecture import load_architecture
from shared.rpc.choices import KEPT_TOKENS

_PROGRESS = ("generation_tokens_total", "prompt_tokens_total", "layers_total")
_ACTIVITY = ("num_requests_running", "num_requests_waiting", "generation_tokens_total")
_ALL_TOKENS = 1 << 30  # as a top-k, which vLLM lowers to the vocabulary's size
_BUSY_SECONDS = (0.2, 1.0, 3.0)  # before each further try of a load that was turned away
_SEE_THE_FOLDER = 'see that it has the run folder at the same path, or set inference.weight_transport = "network"'


class HttpEngine(engines.Engine):
    """The routes that a plain `vllm serve` has."""

    def __init__(self, url: str, settings: Settings, key: str | None = None) -> None:
        self._http, self._settings = HttpClient(url, key), settings
        self.url = self._http.url
        self._served_name, self._is_vllm = settings.model.name, False
        self._has_sent_images = False

    async def read_progress(self, timeout: float) -> float | None:
        counters = await self._read_metrics(_PROGRESS, timeout)
        return sum(counters.values()) if counters else None

    async def read_activity(self, timeout: float) -> Activity | None:
        if len(found := await self._read_metrics(_ACTIVITY, timeout)) < len(_ACTIVITY):
            return None
        running, waiting, tokens = (found[name] for name in _ACTIVITY)
        return Activity(int(running + waiting), int(waiting), tokens)

    async def _read_metrics(self, names: tuple[str, ...], timeout: float) -> dict[str, float]:
        """Those of the named metrics that it reports, each summed over the engines behind it."""
        with suppress(ServerError, TimeoutError, ValueError):
            async with asyncio.timeout(timeout):
                page = (await self._http.request("GET", "/metrics")).decode()
            # Lines in Prometheus' format. A pattern that begins with a line break is found faster than one with `^`.
            lines = re.findall(rf"\n(?:vllm|tandem):({'|'.join(names)})(?:{{.*}})? (\S+)", f"\n{page}")
            values = {name: [float(value) for each, value in lines if each == name] for name in names}
            return {name: sum(each) for name, each in values.items() if each and math.isfinite(sum(each))}
        return {}

    async def check_health(self, timeout: float) -> None:
        await self._call("GET", "/health", timeout=timeout)

    async def close(self) -> None:
        await self._http.close()

    async def _post(self, body: dict[str, Any]) -> bytes:
        if "token_ids" not in body:
            return await self._http.complete(body)
        self._has_sent_images |= "content_parts" in body
        try:
            return await self._http.request("POST", TOKENS_ROUTE, body)
        except ServerError as error:
            if error.status == 403 and "content_parts" in body:
                raise InputError(f"{self.url} takes no images: start vLLM with --enable-scale-out.") from None
            if error.status in (403, 404) and "content_parts" not in body:
                raise InputError(
                    f"sampling.top_p and sampling.top_k: {self.url} has no route that reports the tokens that it kept. "
                    "Start vLLM 0.35 with --enable-scale-out and --return-sampling-mask."
                ) from None
            raise

    async def _find_model(self, name: str | None, key: str) -> dict[str, Any]:
        """The card of the model with this name, or of the first. Requests then go to that model."""
        listing = await self._require("GET", "/v1/models", f"{key} must name vLLM servers")
        served: list[dict[str, Any]] = [card for card in listing.get("data", []) if not card.get("parent")]
        card = next((card for card in served if name is None or _serves(card, name)), None)
        if card is None:
            names = ", ".join(str(each.get("root") or each.get("id")) for each in served)
            raise InputError(
                f"{self.url} serves {names}, not {name}: start it with that model, "
                f"or with --served-model-name {name} if this is a copy of it."
            )
        seq_len = self._settings.model.seq_len
        if (context := card.get("max_model_len") or seq_len) < seq_len:
            raise InputError(
                f"{self.url} has a context of {context} tokens: start it with --max-model-len {seq_len}, "
                "or lower model.seq_len."
            )
        self._served_name, self._is_vllm = str(card["id"]), card.get("owned_by") == "vllm"
        return card

    async def _require_batch_invariance(self) -> None:
        fix = "start it with the `inference` command and this config, or vLLM on a GPU with VLLM_BATCH_INVARIANT=1"
        info = await self._require("GET", "/server_info", fix)
        if not info.get("vllm_env", {}).get("VLLM_BATCH_INVARIANT") or "device_config=cpu" in info["vllm_config"]:
            raise InputError(f"deterministic: the results of {self.url} depend on what else is in its batch: {fix}.")

    async def _require(self, method: str, route: str, fix: str, body: Any = None) -> Any:
        """A call that turns a missing route or a wrong key into one sentence with its fix."""
        try:
            return await self._call(method, route, body, timeout=self._settings.inference.outage_timeout)
        except ServerError as error:
            if error.status in (401, 403):
                raise InputError(f"{self.url} refuses the API key: set {API_KEY_VARIABLE} to its key.") from None
            if error.status == 404:
                raise InputError(f"{self.url} has no route {route}: {fix}.") from None
            if error.status not in (400, 422):  # then the route is there
                raise
        return {}

    async def _call(self, method: str, route: str, body: Any = None, *, timeout: float | None = None) -> Any:
        timeout = timeout or self._settings.inference.startup_timeout
        try:
            async with asyncio.timeout(timeout):
                raw = await self._http.request(method, route, body)
            return msgspec.json.decode(raw)
        except TimeoutError:
            message = f"{self.url} cannot be reached: no answer to {route} within {timeout:g} s"
            raise ServerError(message, is_stuck=True) from None
        except (msgspec.DecodeError, UnicodeDecodeError):  # some routes answer in plain text
            return {}


class PolicyEngine(HttpEngine, engines.Reloading, engines.Sleeping, Receiving):
    """For the model that is trained, with vLLM's development routes."""

    _has_loaded = False
    _adapter_fixes: tuple[str, ...] = ()  # what to try if its first adapter does not load

    async def check_settings(self, *, will_reload: bool) -> None:
        model = self._settings.model
        await self._find_model(model.name, "inference.urls")
        if will_reload and self._is_vllm and load_architecture(model).model_type == "gpt_oss":
            raise InputError(
                f"{self.url} is vLLM, which accepts new weights for gpt-oss but keeps its old experts. "
                'Train an adapter, with [model.lora], or set inference.backend = "embedded".'
            )
        await self._require("GET", "/weight_info", "start vLLM with VLLM_SERVER_DEV_MODE=1")
        if model.lora:
            fix = "start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            await self._require("POST", "/v1/load_lora_adapter", fix, {})
        if self._settings.deterministic:
            await self._require_batch_invariance()
        await self._check_quantization()

    async def _check_quantization(self) -> None:
        """A server in fp8 has no true weights to evaluate, so it must not serve a run that counts on them."""
        wanted, fix = self._settings.inference.quantization, "start it with the `inference` command and this config"
        info = await self._require("GET", "/server_info", fix) if wanted else {}
        if not wanted and self._is_vllm and self._settings.inference.urls:
            with suppress(ServerError):  # a proxy need not pass this route on
                info = await self._call("GET", "/server_info", timeout=self._settings.inference.outage_timeout)
        named = re.findall(r"\bquantization=(\w+)", str(info.get("vllm_config")))
        found = next((key for key, name in SERVERS_QUANTIZATION.items() if name in named), None)
        if found != wanted:
            raise InputError(
                f"inference.quantization: {self.url} has {found or 'none'}, and this run {wanted or 'none'}: {fix}."
            )

    async def read_label(self, timeout: float) -> str:
        return str((await self._call("GET", "/weight_info", timeout=timeout)).get("weight_version"))

    async def write_label(self, label: str) -> None:
        await self._call("POST", "/update_weight_version", {"new_version": label})

    async def pause(self, *, keep_cache: bool = False) -> None:
        """The default mode aborts requests, and by default those that are kept are computed again.

        A reload empties the workers' cache of encoded images, and only clearing tells vLLM's scheduler so.
        """
        clear_cache = self._has_sent_images or not keep_cache
        await self._call("POST", f"/pause?mode=keep&clear_cache={str(clear_cache).lower()}")

    async def resume(self) -> None:
        await self._call("POST", "/resume")

    async def is_paused(self) -> bool:
        return bool((await self._call("GET", "/is_paused")).get("is_paused"))

    async def send_weights(self, upload: Upload, *, is_joining: bool) -> tuple[Path, int]:
        timeout = self._settings.inference.startup_timeout
        try:
            async with asyncio.timeout(timeout):
                return await upload.send(self._http, is_joining=is_joining)
        except TimeoutError:
            raise ServerError(f"{self.url} did not take the weights within {timeout:g} s", is_stuck=True) from None

    async def load_weights(self, path: Path) -> None:
        await self._load(path, "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(path)}})

    async def load_adapter(self, name: str, path: Path) -> None:
        """The last field tells how peft lays out an adapter of experts, and has no effect on any other."""
        body = {"lora_name": name, "lora_path": str(path), "is_3d_lora_weight": True}
        await self._load(path, "/v1/load_lora_adapter", body, undo=partial(self.unload_adapter, name))

    async def unload_adapter(self, name: str) -> None:
        try:
            await self._call("POST", "/v1/unload_lora_adapter", {"lora_name": name})
        except ServerError as error:
            if error.status != 404:  # after a restart it has none
                raise

    async def sleep(self) -> None:
        await self._call("POST", "/sleep?level=1&mode=keep")

    async def wake(self, part: Part | None = None) -> None:
        await self._call("POST", f"/wake_up?tags={part}" if part else "/wake_up")

    async def is_sleeping(self) -> bool:
        return bool((await self._call("GET", "/is_sleeping")).get("is_sleeping"))

    async def _load(self, path: Path, route: str, body: Any, undo: Callable[[], Awaitable[None]] | None = None) -> None:
        for delay in (*_BUSY_SECONDS, None):
            try:
                await self._call("POST", route, body)
            except ServerError as error:
                if error.status not in (None, 429, 502, 503, 504):
                    raise self._failed_load(path, error) from None
                if delay is None or error.status is None:  # the load is repeated when the server rejoins
                    raise
                await asyncio.sleep(delay)
                if undo:  # a proxy may have given up on a load that went through
                    await undo()
            else:
                self._has_loaded = True
                return

    def _failed_load(self, path: Path, error: ServerError) -> ServerError:
        fixes = []
        if not self._has_loaded:  # otherwise its settings are known to be right
            fixes += [_SEE_THE_FOLDER] if self._settings.inference.weight_transport == "files" else []
            fixes += self._adapter_fixes if self._settings.model.lora else ()
        message = f"a server cannot load {path}: {'; then '.join([*fixes, 'restart it'])} ({error})"
        return ServerError(message, error.status, needs_restart=True)


class VllmEngine(PolicyEngine, engines.Generating):
    """For a language model that is trained."""

    _adapter_fixes = ("see that it has the LoRA flags which the `inference` command gives vLLM",)

    async def generate(
        self, prompt: TokenPrompt, sampling: Sampling, *, cache_salt: str, adapter: str | None
    ) -> list[Completion]:
        if self._is_vllm and KEPT_TOKENS in self._settings.sampling.choices:
            sampling = _with_top_k(sampling)
        raw = await self._post(request_body(adapter or self._served_name, prompt, sampling, cache_salt))
        return read_reply(raw, prompt, sampling, self.url)

    async def generate_anything(self) -> None:
        await self.generate([3], ONE_TOKEN, cache_salt=CHECK, adapter=None)


def _with_top_k(sampling: Sampling) -> Sampling:
    """The same draw, for a vLLM with --return-sampling-mask. That refuses a request with no temperature or no top-k."""
    if not sampling.temperature:
        return replace(sampling, temperature=1, top_k=1)
    return replace(sampling, top_k=sampling.top_k or _ALL_TOKENS)


def _serves(card: dict[str, Any], name: str) -> bool:
    names = [each for each in (card.get("root"), card.get("id")) if isinstance(each, str)]
    return any(name in (each, str(Path(each).resolve())) for each in names)
