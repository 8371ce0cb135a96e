"""What the orchestrator asks of an inference engine: vLLM, the embedded server, or the planner's model of one."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from shared.errors import Setback
from shared.rpc.samples import Floats, Ints

Part = Literal["weights", "kv_cache"]  # of a sleeping engine

CHECK = "check"  # the purpose of requests that are no rollouts
BAD_REPLY = "the server sent missing or invalid log-probabilities"


class ServerError(Exception):
    """This server cannot work at present. Another may."""

    def __init__(
        self, message: str, status: int | None = None, *, needs_restart: bool = False, is_stuck: bool = False
    ) -> None:
        super().__init__(message)
        self.status, self.needs_restart = status, needs_restart
        self.is_stuck = is_stuck  # it may answer its health checks, but it does not generate

    @property
    def is_busy(self) -> bool:
        """The server, or a proxy before it, turned the request away without working on it."""
        return self.status in (429, 503)


class RequestFailed(Setback):
    """A server that still works has failed on this request, or kept turning it away. Only another can show why."""

    def __init__(self, message: str, *, is_turned_away: bool = False) -> None:
        super().__init__(message)
        self.is_turned_away = is_turned_away


class RequestRefused(Exception):
    """No server would take this request."""


@dataclass(frozen=True)
class Sampling:
    """The settings of one request, for `n` completions of one prompt. At temperature 0, nothing is left to chance."""

    n: int
    temperature: float
    max_tokens: int
    seed: int
    stop_token_ids: tuple[int, ...] = ()
    purpose: str = "rollout"  # for the server's logs
    top_p: float = 1.0  # these two are for evaluation alone, since the trainer does not apply them
    top_k: int = 0
    stop: tuple[str, ...] = ()  # a reply ends with the token that completes one of these, and its text before it
    priority: int = 0  # a server that cannot run all requests at once starts with the lowest


@dataclass(frozen=True)
class ImagePrompt:
    """Token ids with images. A server gets one placeholder for each image, and must expand them as we did."""

    token_ids: list[int]
    with_placeholders: list[int]
    images: tuple[bytes, ...]  # PNG or JPEG files


TokenPrompt = list[int] | ImagePrompt


@dataclass(frozen=True)
class Completion:
    """One sampled reply. If it has a `failure`, its tokens cannot be trained on."""

    text: str
    ids: Ints
    logprobs: Floats
    finish_reason: str
    failure: str | None

    @property
    def size(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Activity:
    """What a server reports of its own work, for all of its clients."""

    unfinished: int  # rollouts that are running or waiting
    waiting: int
    tokens: float  # generated since it started


def seed_for(*parts: object) -> int:
    """A request's n samples use the seeds from this one up, so related requests need seeds that lie far apart."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


class Generator(Protocol):
    """All that an episode needs of a server."""

    async def generate(self, prompt: TokenPrompt, sampling: Sampling) -> list[Completion]: ...


class Engine(Protocol):
    """One engine's operations, with no memory of them: `Server` keeps that. Each can raise ServerError."""

    url: str

    async def generate(self, prompt: Any, sampling: Sampling, *, cache_salt: str, adapter: str | None) -> list[Any]:
        """Completions of token ids, a teacher's scores for them, or a text's trajectories. Each has a `size`.

        Only requests with the same salt share a cached prefix. Raises RequestRefused for a bad request.
        """

    async def generate_anything(self) -> None:
        """The smallest request that any working engine answers."""

    async def read_progress(self, timeout: float) -> float | None:
        """A number that changes for as long as it computes, if it has one."""

    async def read_activity(self, timeout: float) -> Activity | None:
        """None if it does not report that, or does not answer."""

    async def check_health(self, timeout: float) -> None: ...

    async def check_settings(self, *, will_reload: bool) -> None:
        """Raises InputError, with the fix, if it was not started as this run needs."""

    async def read_label(self, timeout: float) -> str:
        """The label is text that the engine keeps for us, to name its weights and the run that has claimed it."""

    async def write_label(self, label: str) -> None: ...

    async def pause(self) -> None:
        """Running requests freeze, and after `resume` they go on with whatever weights it holds by then."""

    async def resume(self) -> None: ...

    async def is_paused(self) -> bool: ...

    async def send_weights(self, upload: Any, *, may_patch: bool) -> tuple[Path, int]:
        """Put an `Upload` on its machine. Returns where it lies there, and the bytes that were sent."""

    async def load_weights(self, path: Path) -> None: ...

    async def load_adapter(self, name: str, path: Path) -> None: ...

    async def unload_adapter(self, name: str) -> None:
        """Does nothing if it has no such adapter."""

    async def sleep(self) -> None:
        """Free the device. Requests are held until both parts are awake."""

    async def wake(self, part: Part | None = None) -> None: ...

    async def is_sleeping(self) -> bool: ...

    async def close(self) -> None: ...
