"""Calling the user's code in worker processes, where it can neither block nor crash the run."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Literal, Self

from orchestrator.workers.host import CLOSE, MAX_RESULT_BYTES
from orchestrator.workers.output import WorkerOutput
from orchestrator.workers.results import LATE, LOST, NO_WORKER, Result, Signature
from shared.config import EnvConfig
from shared.config.cli import SECRET_VARIABLE
from shared.errors import InputError, Setback, TandemError, describe_exit
from shared.runtime.clock import now
from shared.runtime.cores import num_cores
from shared.runtime.processes import SAME_HASHES, kill, spawn
from shared.runtime.teardown import Teardown

MAX_WORKERS = 16
LOAD_SECONDS, CLOSE_SECONDS = 600, 10
QUICK_SECONDS = 0.002
MAX_TRIES = 3  # of a call in a deterministic run
MARGIN_SECONDS = 2  # a worker enforces the time limit itself, unless async code blocks it

Kind = Literal["function", "tool", "environment"]
Method = Callable[[str, dict[str, Any]], Awaitable[Result]]


class _Worker:
    def __init__(self, process: asyncio.subprocess.Process, timeout: float) -> None:
        self.process = process
        self.ending = ""  # why it ended, once it has
        self.num_episodes = 0
        self.turn = asyncio.Semaphore()  # its episodes' calls to plain code go one at a time
        self.calls: dict[int, tuple[asyncio.Future[Result], float]] = {}  # each with its deadline, oldest first
        self._timeout = timeout
        self._ids = itertools.count()
        self._limit: asyncio.Timeout | None = None

    def send(self, message: Any) -> None:
        assert self.process.stdin
        if not self.process.stdin.is_closing():
            self.process.stdin.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> Any:
        assert self.process.stdout
        line = await self.process.stdout.readline()
        return json.loads(line) if line.endswith(b"\n") else None

    def call(self, episode: int | None, method: str, arguments: dict[str, Any]) -> asyncio.Future[Result]:
        result, call_id = asyncio.Future[Result](), next(self._ids)
        if self.ending:
            result.set_result(Result(failure=self.ending))
        else:
            self.calls[call_id] = result, now() + self._timeout
            self.send([call_id, episode, method, arguments])
            self._set_limit()
        return result

    async def listen(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as self._limit:
                self._set_limit()
                while message := await self.receive():
                    self.calls.pop(message.pop("id"))[0].set_result(Result(**message))
                    self._set_limit()
        self.ending = LOST
        with suppress(TimeoutError):
            await asyncio.wait_for(self.process.wait(), 0.1)
        await kill(self.process)
        self.ending += f", which {describe_exit(self.process.returncode or 0)}"
        for result, deadline in self.calls.values():
            is_late = now() >= deadline
            result.set_result(Result(failure=f"{LATE} {self._timeout:g} s" if is_late else self.ending))

    def _set_limit(self) -> None:
        if self._limit and not self._limit.expired():
            self._limit.reschedule(next((deadline + MARGIN_SECONDS for _, deadline in self.calls.values()), None))


class WorkerPool:
    """The workers of one function or class.

    Plain code gets up to a worker for each core, one call at a time. Async code shares a single worker.
    In a deterministic run, a call that is late or loses its worker is made again, so that neither decides a reward.
    """

    signatures: dict[str, Signature]  # by method; a function's is under ""
    schemas: list[dict[str, Any]]  # of a tool, or of a class of them

    def __init__(self, spec: str, kind: Kind, timeout: float, settings: dict[str, Any], pools: "WorkerPools") -> None:
        self._spec, self._kind, self._timeout, self._settings = spec, kind, timeout, settings
        self._output, self._teardown = pools.output, pools.teardown
        self._is_deterministic = pools.is_deterministic
        self.name = spec.rpartition(":")[2]
        self._workers: list[_Worker] = []
        self._closing: set[asyncio.Task[None]] = set()
        self._choosing = asyncio.Lock()
        self._episode_ids = itertools.count()
        self._are_calls_quick = False
        self.has_answered = False  # some call has ended within its time limit

    async def start(self, concurrency: int) -> Self:
        self._teardown.push("stopping the workers", self._stop)
        await self._add_worker()
        self._max_workers = 1 if self._is_async else min(num_cores(), MAX_WORKERS, concurrency)
        self._slots = asyncio.Semaphore(concurrency if self._is_async else self._max_workers)
        return self

    async def map(self, calls: list[dict[str, Any]]) -> list[Result]:
        """Quick calls go as one message, which costs less than they do. If one of them fails, each goes alone."""
        if self._are_calls_quick and not (whole := await self({"calls": calls}, "each")).failure:
            return list(map(Result, whole.value))
        return await asyncio.gather(*map(self, calls))

    async def __call__(self, arguments: dict[str, Any], method: str = "") -> Result:
        for _ in range(MAX_TRIES):
            result = await self._call_once(arguments, method)
            if not (self._is_deterministic and result.is_mishap):
                return result
        raise TandemError(
            f"a call of {self._spec} failed {MAX_TRIES} times, and a deterministic run may not leave out what could "
            f"succeed another time. The last time it {result.failure}"
        )

    async def _call_once(self, arguments: dict[str, Any], method: str) -> Result:
        await self._slots.acquire()
        try:
            result = (await self._choose(lambda worker: len(worker.calls))).call(None, method, arguments)
        except BaseException as error:
            self._slots.release()
            if isinstance(error, InputError):  # the code did load once
                return Result(failure=f"{NO_WORKER}: {error}"[:300])
            raise
        answer = await _holding(self._slots, result)
        self.has_answered |= not answer.is_late
        self._are_calls_quick = not (self._is_async or answer.failure) and answer.seconds < QUICK_SECONDS
        return answer

    @asynccontextmanager
    async def episode(self) -> AsyncIterator[Method]:
        """Yields the way to call the methods of a new instance, which stays in one worker."""
        try:
            worker = await self._choose(lambda worker: worker.num_episodes)
        except InputError as error:
            raise Setback(f"{self._spec} {NO_WORKER}: {error}") if self._is_deterministic else error from None
        episode = next(self._episode_ids)
        slots = self._slots if self._is_async else worker.turn

        async def call(method: str, arguments: dict[str, Any]) -> Result:
            await slots.acquire()
            result = await _holding(slots, worker.call(episode, method, arguments))
            if self._is_deterministic and result.is_mishap:  # the instance is spoilt, so its group begins again
                raise Setback(f"`{method}` {result.failure}")
            return result

        async def close() -> None:
            await slots.acquire()
            await _holding(slots, worker.call(episode, CLOSE, {}))

        worker.num_episodes += 1
        try:
            yield call
        finally:
            worker.num_episodes -= 1
            self._closing.add(closing := self._teardown.spawn(close()))  # also for an episode that is cancelled
            closing.add_done_callback(self._closing.discard)
        await asyncio.wait([closing])

    async def _choose(self, load: Callable[[_Worker], int]) -> _Worker:
        async with self._choosing:
            self._workers = [worker for worker in self._workers if not worker.ending]
            if len(self._workers) < self._max_workers and all(map(load, self._workers)):
                return await self._add_worker()
            return min(self._workers, key=load)

    async def _add_worker(self) -> _Worker:
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
        environ = SAME_HASHES | {SECRET_VARIABLE: ""}  # a tool may run what the model writes
        process = await spawn(
            "orchestrator.workers.worker", environ, stderr=self._output.pipe, limit=2 * MAX_RESULT_BYTES, **pipes
        )
        worker = _Worker(process, self._timeout)
        try:
            worker.send([self._spec, self._kind, self._timeout, self._settings])
            greeting: Any = {"failure": f"{self._spec} did not load within {LOAD_SECONDS} s: see {self._output.path}"}
            with suppress(TimeoutError):
                greeting = await asyncio.wait_for(worker.receive(), LOAD_SECONDS)
            greeting = greeting or {"failure": f"{self._spec} ended its process: see {self._output.path}"}
            if "failure" in greeting:
                raise InputError(greeting["failure"])
        except BaseException:
            await kill(process)
            raise
        self._is_async, self.schemas = greeting["is_async"], greeting["schemas"]
        self.signatures = {name: Signature(**fields) for name, fields in greeting["signatures"].items()}
        self._workers.append(worker)
        self._teardown.spawn(worker.listen())
        return worker

    async def _stop(self) -> None:
        if self._closing:
            await asyncio.wait(self._closing, timeout=CLOSE_SECONDS)
        for worker in self._workers:
            await kill(worker.process)


async def _holding(slots: asyncio.Semaphore, result: asyncio.Future[Result]) -> Result:
    """A caller that is cancelled leaves the worker busy, so its slot is free only once the worker answers."""
    result.add_done_callback(lambda _: slots.release())
    return await asyncio.shield(result)


class WorkerPools:
    """All of a run's user code. Environments that name the same code with the same limits share its workers."""

    def __init__(self, log_path: Path, teardown: Teardown, *, is_deterministic: bool = False) -> None:
        self.output = WorkerOutput(log_path, teardown)
        self.teardown, self.is_deterministic = teardown, is_deterministic
        self._started: dict[object, WorkerPool] = {}
        self._rooms: dict[object, asyncio.Semaphore] = {}

    def room_for_episodes(self, env: EnvConfig) -> AbstractAsyncContextManager[Any]:
        """Holds `max_open_episodes`. Training and evaluation share it where they share an OpenEnv server."""
        if not (limit := env.max_open_episodes):
            return nullcontext()
        return self._rooms.setdefault((env.data, limit), asyncio.Semaphore(limit))

    async def load(
        self, spec: str, kind: Kind, timeout: float, concurrency: int, settings: dict[str, Any] | None = None
    ) -> WorkerPool:
        """`settings` are for a built-in reward that loads a model."""
        if (key := (spec, kind, timeout, concurrency, json.dumps(settings or {}, sort_keys=True))) not in self._started:
            pool = WorkerPool(spec, kind, timeout, settings or {}, self)
            self._started[key] = await pool.start(concurrency)
        return self._started[key]
