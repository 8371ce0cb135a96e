"""The checks on a server that joins. Each turns a misconfiguration into one sentence with its fix."""

import asyncio
from collections.abc import Awaitable, Callable

from orchestrator.rollouts.generation import Completion, Sampling
from orchestrator.servers.claim import Claim
from orchestrator.servers.engine import CHECK, Engine, RequestRefused, ServerError
from orchestrator.servers.weights import INCOMPLETE_LABEL, has_published_weights
from shared.config import Config
from shared.errors import InputError


async def check_settings(engine: Engine, claim: Claim, config: Config, *, needs_published: bool) -> None:
    await engine.check_settings(will_reload=not (needs_published or config.trainer.simulate))
    label = (await claim.require_free()).weights
    if label == INCOMPLETE_LABEL:  # even a good reload may not repair it
        raise ServerError(f"{engine.url} failed to load weights, and stays paused: restart it.", needs_restart=True)
    if needs_published and not has_published_weights(label):
        need = "LoRA needs" if config.model.lora else "this evaluation is of"
        raise InputError(f"{engine.url} has another run's weights, and {need} the published ones: restart it.")


async def check_logprobs(
    url: str, generate: Callable[[list[int], Sampling], Awaitable[list[Completion]]], config: Config
) -> None:
    """Near temperature 0 the likeliest token has a log-probability of 0, unless the server reports raw ones."""
    if config.sampling.temperature == 1:
        return
    for token in range(3, 11):  # a prompt can have two tokens in a tie
        try:
            async with asyncio.timeout(config.inference.group_timeout):
                [reply] = await generate([token], Sampling(1, 0.01, 1, 0, purpose=CHECK))
        except (TimeoutError, RequestRefused) as error:
            raise ServerError(f"{url} does not generate: {error!r}") from None
        if reply.failure or reply.logprobs[0] > -1e-3:
            return
    raise InputError(
        f"{url} reports log-probabilities without the temperature: start it with "
        "--logprobs-mode processed_logprobs, or set sampling.temperature = 1."
    )
