"""The checks on a server that joins. Each turns a misconfiguration into one sentence with its fix."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.servers.engine import Connection, RequestRefused, Sampling, ServerError
from shared.config import Config
from shared.config.cli import API_KEY_VARIABLE
from shared.errors import InputError

CHECK = "check"  # the purpose of requests that are no rollouts

# A server's label outlives a run, so it tells the next run what was done to the server.
# One that starts with ON_PUBLISHED says that the published weights are still in place, as under LoRA.
UNTOUCHED, TORN, ON_PUBLISHED = "default", "torn", "lora-"


async def check_settings(connection: Connection, config: Config, *, needs_published: bool) -> str:
    """Returns the name under which the server knows the model."""
    url, model = connection.url, config.model

    async def ask(method: str, route: str, absent: str, body: Any = None) -> Any:
        try:
            return await connection.control(method, route, body, timeout=config.inference.outage_timeout)
        except ServerError as error:
            if error.status in (401, 403):
                raise InputError(f"{url} refuses the API key: set {API_KEY_VARIABLE} to its key.") from None
            if error.status == 404:
                raise InputError(f"{url} has no route {route}: {absent}.") from None
            if error.status not in (400, 422):  # then the route is there
                raise

    listing = await ask("GET", "/v1/models", "inference.urls must name vLLM servers")
    served = [card for card in listing.get("data", []) if not card.get("parent")]
    card = next((card for card in served if any(_is_same(card.get(key), model.name) for key in ("root", "id"))), None)
    if card is None:
        names = ", ".join(str(each.get("root") or each.get("id")) for each in served)
        raise InputError(
            f"{url} serves {names}, not {model.name}: start it with that model, "
            f"or with --served-model-name {model.name} if this is a copy of it."
        )
    if (context := card.get("max_model_len") or model.seq_len) < model.seq_len:
        raise InputError(
            f"{url} has a context of {context} tokens: start it with --max-model-len {model.seq_len}, "
            "or lower model.seq_len."
        )
    label = str((await ask("GET", "/weight_info", "start vLLM with VLLM_SERVER_DEV_MODE=1")).get("weight_version"))
    if label == TORN:  # even a good reload may not repair it
        raise ServerError(f"{url} failed to load weights, and stays paused: restart it.", needs_restart=True)
    if needs_published and label != UNTOUCHED and not label.startswith(ON_PUBLISHED):
        need = "LoRA needs" if model.lora else "this evaluation is of"
        raise InputError(f"{url} has another run's weights, and {need} the published ones: restart it.")
    if model.lora:
        fix = "start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        await ask("POST", "/v1/load_lora_adapter", fix, {})
    return str(card["id"])


async def check_logprobs(connection: Connection, model: str, salt: str, config: Config) -> None:
    """Near temperature 0 the likeliest token has a log-probability of 0, unless the server reports raw ones."""
    if config.sampling.temperature == 1:
        return
    for token in range(3, 11):  # a prompt can have two tokens in a tie
        try:
            async with asyncio.timeout(config.inference.group_timeout):
                [reply] = await connection.complete(model, salt, [token], Sampling(1, 0.01, 1, 0, purpose=CHECK))
        except (TimeoutError, RequestRefused) as error:
            raise ServerError(f"{connection.url} does not generate: {error!r}") from None
        if reply.failure or reply.logprobs[0] > -1e-3:
            return
    raise InputError(
        f"{connection.url} reports log-probabilities without the temperature: start it with "
        "--logprobs-mode processed_logprobs, or set sampling.temperature = 1."
    )


@contextmanager
def explaining_unseen(path: Path | None) -> Iterator[None]:
    try:
        yield
    except ServerError as error:
        if error.status is None:
            raise
        fix = "see that it has the run folder at the same path, and restart it"
        raise ServerError(f"a server cannot load {path}: {fix} ({error})", error.status, needs_restart=True) from None


def _is_same(served: object, name: str) -> bool:
    return isinstance(served, str) and (served == name or str(Path(served).resolve()) == name)
