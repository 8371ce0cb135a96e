"""Calling a user's reward function in worker processes, where it can neither block nor crash the run."""

import asyncio
import itertools
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shared.cores import num_cores
from shared.errors import InputError, describe_exit
from shared.processes import kill, spawn
from shared.teardown import Teardown

ASYNC_CALLS = 64
MARGIN_SECONDS = 2  # a worker enforces the time limit itself, unless an async function blocks it


@dataclass(frozen=True)
class Score:
    value: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Signature:
    is_async: bool
    required: list[str]
    optional: list[str]
    takes_all: bool

    def select(self, available: dict[str, Any]) -> dict[str, Any]:
        names = available if self.takes_all else (*self.required, *self.optional)
        return {name: available[name] for name in names if name in available}


class Reward:
    """A plain function gets up to a worker for each core, one call at a time. An async one shares a single worker."""

    signature: Signature

    def __init__(self, function: str, timeout: float, log_path: Path, teardown: Teardown) -> None:
        self._function, self._timeout = function, timeout
        self._log_path, self._teardown = log_path, teardown
        self._workers: list[_Worker] = []
        self._starting = asyncio.Lock()

    async def start(self) -> None:
        self._teardown.push("stopping the reward's workers", self._stop)
        await self._add_worker()
        self._calls = asyncio.Semaphore(ASYNC_CALLS if self.signature.is_async else min(num_cores(), 16))

    async def __call__(self, available: dict[str, Any]) -> Score:
        async with self._calls:
            async with self._starting:
                self._workers = [worker for worker in self._workers if worker.is_alive]
                free = (worker for worker in self._workers if self.signature.is_async or not worker.calls)
                try:
                    worker = next(free, None) or await self._add_worker()
                except InputError as error:  # the function did load once
                    return Score(failure=f"no new worker could start: {error}"[:300])
                result = worker.call(self.signature.select(available), self._timeout)
            score = await asyncio.shield(result)  # a cancelled caller leaves the worker busy until it answers
        return Score(failure=f"the reward {score.failure}") if score.failure else score

    async def _add_worker(self) -> "_Worker":
        pipe = asyncio.subprocess.PIPE
        worker = _Worker(await spawn("orchestrator.reward_worker", {}, self._log_path, stdin=pipe, stdout=pipe))
        try:
            worker.send({"function": self._function, "timeout": self._timeout})
            greeting = await worker.receive() or {
                "failure": f"{self._function} ended its process: see {self._log_path}"
            }
            if "failure" in greeting:
                raise InputError(f"reward: {greeting['failure']}")
        except BaseException:
            await kill(worker.process)
            raise
        self.signature = Signature(**greeting)
        self._workers.append(worker)
        self._teardown.spawn(worker.listen(self._timeout))
        return worker

    async def _stop(self) -> None:
        for worker in self._workers:
            await kill(worker.process)


class _Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process, self.is_alive = process, True
        self.calls: dict[int, tuple[asyncio.Future[Score], float]] = {}  # each with its deadline, oldest first
        self._ids = itertools.count()
        self._limit: asyncio.Timeout | None = None

    def send(self, message: Any) -> None:
        assert self.process.stdin
        self.process.stdin.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> Any:
        assert self.process.stdout
        line = await self.process.stdout.readline()
        return json.loads(line) if line.endswith(b"\n") else None

    def call(self, arguments: dict[str, Any], timeout: float) -> asyncio.Future[Score]:
        loop, call_id = asyncio.get_running_loop(), next(self._ids)
        self.calls[call_id] = loop.create_future(), loop.time() + timeout
        self.send([call_id, arguments])
        self._set_limit()
        return self.calls[call_id][0]

    async def listen(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as self._limit:
                self._set_limit()
                while message := await self.receive():
                    self.calls.pop(message.pop("id"))[0].set_result(Score(**message))
                    self._set_limit()
        self.is_alive = False
        with suppress(TimeoutError):
            await asyncio.wait_for(self.process.wait(), 0.1)
        await kill(self.process)
        for result, deadline in self.calls.values():
            is_late = asyncio.get_running_loop().time() >= deadline
            ending = f"lost its worker, which {describe_exit(self.process.returncode or 0)}"
            result.set_result(Score(failure=f"took more than {timeout:g} s" if is_late else ending))

    def _set_limit(self) -> None:
        if self._limit and not self._limit.expired():
            self._limit.reschedule(next((deadline + MARGIN_SECONDS for _, deadline in self.calls.values()), None))
