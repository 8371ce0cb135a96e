"""What the embedded server needs of a kind of model. Pausing, reloading, sleeping and adapters are the same for all."""

from collections import deque
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from aiohttp import web
from torch import nn

from inference.adapters import Adapters


class LayerCounter:
    """Counts the passes through a model's repeated layers. That shows it at work, where a step takes minutes."""

    def __init__(self) -> None:
        self.count = 0

    def watch(self, model: nn.Module) -> None:
        for layers in model.modules():
            for layer in layers.children() if isinstance(layers, nn.ModuleList) else ():  # a list may hold None
                layer.register_forward_hook(self._add)

    def _add(self, *_: object) -> None:
        self.count += 1


class Job(Protocol):
    """One of a request's n completions or trajectories."""

    finish_reason: str | None

    @property
    def is_urgent(self) -> bool:
        """The trainer waits for it, so it goes before rollouts."""


class Engine(Protocol):
    """Generates on one thread. Another may append to `waiting`, or set a job's `finish_reason`."""

    adapters: Adapters
    progress: LayerCounter
    waiting: deque[Any]
    running: list[Any]
    num_actions: int  # tokens or denoising steps, since it started

    def step(self) -> Sequence[Job]:
        """One pass of the model. Returns the jobs that finished."""

    def forget(self) -> None:
        """Drop all that earlier requests have left in a cache."""

    def sleep(self) -> None: ...

    def wake(self) -> None: ...

    def reload(self, path: str) -> None: ...


class Backend(Protocol):
    """An engine, and the routes through which it gets its jobs."""

    request_types: ClassVar[dict[str, type[Any]]]  # for each route, a msgspec struct with a `model`

    @property
    def engine(self) -> Engine: ...

    def jobs(self, request: Any, adapter: str | None) -> Sequence[Job]:
        """Raises ValueError for a request that cannot be served."""

    async def reply(self, request: Any, jobs: Any) -> web.Response: ...
