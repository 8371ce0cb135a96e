"""A modelled server, behind the same Connection as a real one."""

import asyncio
import itertools
import math
from typing import Any

from orchestrator.servers.engine import Completion, Connection, Sampling
from shared.runtime.clock import now
from tandem.plan.decoding import Decoder
from tandem.plan.workload import Workload


class ModelledServer(Connection):
    """A prompt is the number of one of the workload's groups."""

    def __init__(self, url: str, model: str, workload: Workload) -> None:
        super().__init__(url)
        self.cancelled_tokens = 0.0
        self.is_paused = False
        self._model, self._workload = model, workload
        self._decoder, self._time = Decoder(workload.speed), now()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        self._ids = itertools.count()
        self._timer: asyncio.TimerHandle | None = None

    async def close(self) -> None:
        pass

    async def _complete(self, model: str, salt: str, prompt: list[int], sampling: Sampling) -> list[Completion]:
        group, request = self._workload.groups[prompt[0]], next(self._ids)
        self._catch_up()
        self._decoder.add(request, group.lengths)
        done = self._waiting[request] = asyncio.get_running_loop().create_future()
        self._set_timer()
        try:
            await done
        except asyncio.CancelledError:
            self._catch_up()
            self.cancelled_tokens += self._decoder.remove(request) if self._waiting.pop(request, None) else 0
            self._set_timer()
            raise
        return group.completions

    async def _call(self, method: str, route: str, body: Any, timeout: float) -> Any:
        if route.startswith(("/pause", "/resume")):
            self._catch_up()
            self.is_paused = route != "/resume"
            self._set_timer()
        return {"data": [{"id": self._model}]} if route == "/v1/models" else {}

    def _catch_up(self) -> None:
        for request in [] if self.is_paused else self._decoder.advance(now() - self._time):
            if not (done := self._waiting.pop(request)).done():
                done.set_result(None)
        self._time = now()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self.is_paused and (seconds := self._decoder.seconds_to_next()) < math.inf:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._on_timer)

    def _on_timer(self) -> None:
        self._catch_up()
        self._set_timer()
