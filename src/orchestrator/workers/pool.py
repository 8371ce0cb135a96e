"""Calling the user's code in worker processes, where it can neither block nor crash the run."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from orchestrator.data.binary import as_base64
from orchestrator.sandbox.engine import find_engine
from orchestrator.sandbox.janitor import start_janitor
from orchestrator.workers.host import CLOSE, EACH, MAX_RESULT_BYTES
from orchestrator.workers.keeper import GRACE_SECONDS
from orchestrator.workers.output import WorkerOutput
from orchestrator.workers.results import LATE, LOST, NO_WORKER, Result, Signature
from orchestrator.workers.variables import for_rewards, for_what_the_model_drives, with_hint
from shared.config import EnvConfig
from shared.errors import InputError, describe_exit
from shared.runtime.cores import num_cores
from shared.runtime.logs import log
from shared.runtime.processes import kill, spawn
from shared.runtime.tasks import now
from shared.runtime.teardown import Teardown

MAX_WORKERS = 16
LOAD_SECONDS, CLOSE_SECONDS = 600, 10
QUICK_SECONDS = 0.002
TASK_SECONDS = 24 * 3600  # a task gives its tests their own time, and its sandbox holds every step to a limit
MARGIN_SECONDS = 2  # a worker enforces the time limit itself, unless async code blocks it

Kind = Literal["function", "image_reward", "tool", "environment"]
Method = Callable[[str, dict[str, Any]], Awaitable[Result]]

_is_alone = ContextVar("is_alone", default=False)


@contextmanager
def alone(is_needed: bool) -> Iterator[None]:
    """The block's calls and episodes each get a worker that they share with no other."""
    token = _is_alone.set(is_needed or _is_alone.get())
    try:
        yield
    finally:
        _is_alone.reset(token)


@dataclass(frozen=True)
class Code:
    """A function or class of the user's, and how it is run."""

    spec: str
    kind: Kind
    timeout: float
    concurrency: int
    max_models: int  # workers for a function that a factory has made, since each may hold a model
    settings: dict[str, Any]  # for a built-in reward that loads a model, or for a factory
    sandbox: dict[str, Any]  # the defaults of any `Sandbox` that it opens
    variables: dict[str, str] = field(repr=False)  # all of its process's environment


class _Worker:
    def __init__(self, process: asyncio.subprocess.Process, timeout: float) -> None:
        self.process = process
        self.ending = ""  # why it ended, once it has
        self.num_episodes = 0  # until each is closed
        self.is_spare = False  # for one call or episode at a time
        self.is_retired = False  # it gets no new work, and ends with the last that it has
        self.turn = asyncio.Semaphore()  # its episodes' calls to plain code go one at a time
        self.calls: dict[int, tuple[asyncio.Future[Result], float]] = {}  # each with its deadline, oldest first
        self._timeout = timeout
        self._ids = itertools.count()
        self._limit: asyncio.Timeout | None = None

    def send(self, message: Any) -> None:
        assert self.process.stdin
        if not self.process.stdin.is_closing():
            self.process.stdin.write(json.dumps(message, default=as_base64).encode() + b"\n")

    async def receive(self) -> Any:
        assert self.process.stdout
        line = await self.process.stdout.readline()
        return json.loads(line) if line.endswith(b"\n") else None

    def call(self, episode: int | None, method: str, arguments: dict[str, Any]) -> asyncio.Future[Result]:
        result, call_id = asyncio.Future[Result](), next(self._ids)
        if self.ending:
            result.set_result(Result(failure=self.ending, is_lost=True))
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
                    self.is_retired |= message.pop("must_retire", False)
                    result, _ = self.calls[call_id := message.pop("id")]
                    if self.is_retired and len(self.calls) == 1 and not self.num_episodes:
                        await self.end()  # first, so that a call's processes are gone when it returns
                    del self.calls[call_id]
                    result.set_result(Result(**message))
                    self._set_limit()
        self.ending = LOST
        await self.end()
        self.ending += f", which {describe_exit(self.process.returncode or 0)}"
        for result, deadline in self.calls.values():
            failure = f"{LATE} {self._timeout:g} s" if now() >= deadline else self.ending
            result.set_result(Result(failure=failure, is_lost=True))

    async def end(self) -> None:
        """With all that it started, which its keeper sees to."""
        assert self.process.stdin
        if not self.process.stdin.is_closing():
            self.process.stdin.transport.abort()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.process.wait(), GRACE_SECONDS + MARGIN_SECONDS)
        finally:
            await kill(self.process)

    def _set_limit(self) -> None:
        if self._limit and not self._limit.expired():
            self._limit.reschedule(next((deadline + MARGIN_SECONDS for _, deadline in self.calls.values()), None))


class WorkerPool:
    """The workers of one function or class.

    Plain code gets up to a worker for each core, one call at a time. Async code shares a single worker.
    """

    signatures: dict[str, Signature]  # by method; a function's is under ""
    schemas: list[dict[str, Any]]  # of a tool, or of a class of them

    def __init__(self, code: Code, pools: "WorkerPools") -> None:
        self._code = code
        self._output, self._teardown = pools.output, pools.teardown
        self.name = code.spec.rpartition(":")[2]
        self._workers: list[_Worker] = []
        self._closing: set[asyncio.Task[None]] = set()
        self._choosing = asyncio.Lock()
        self._episode_ids = itertools.count()
        self._are_calls_quick = False
        self.has_answered = False  # some call has ended within its time limit

    async def start(self) -> Self:
        concurrency = self._code.concurrency
        self._teardown.push("stopping the workers", self._stop)
        await self._add_worker()
        if self._warning:
            log.warning(f"The reward {self.name} {self._warning}")
        is_made = any(each.factory_args is not None for each in self.signatures.values())
        limit = self._code.max_models if is_made else concurrency
        self._max_workers = 1 if self._is_async else min(num_cores(), MAX_WORKERS, limit)
        self._slots = asyncio.Semaphore(concurrency if self._is_async else self._max_workers)
        self._spares = asyncio.Semaphore(self._max_workers)
        return self

    async def map(self, calls: list[dict[str, Any]]) -> list[Result]:
        """Quick calls go as one message, which costs less than they do. If one of them fails, each goes alone."""
        if self._are_calls_quick and not (whole := await self({"calls": calls}, EACH)).failure:
            return [Result(**each) for each in whole.value]
        return await asyncio.gather(*map(self, calls))

    async def __call__(self, arguments: dict[str, Any], method: str = "") -> Result:
        is_alone = self._is_async and _is_alone.get()  # a worker takes one call of plain code at a time anyway
        slots = self._spares if is_alone else self._slots
        await slots.acquire()
        try:
            result = (await self._choose(lambda worker: len(worker.calls), is_alone)).call(None, method, arguments)
        except BaseException as error:
            slots.release()
            if isinstance(error, InputError):  # the code did load once
                return Result(failure=f"{NO_WORKER}: {error}"[:300])
            raise
        answer = await _holding(slots, result)
        self.has_answered |= not answer.is_late
        num_calls = len(arguments["calls"]) if method == EACH else 1
        self._are_calls_quick = not (self._is_async or answer.failure) and answer.seconds < QUICK_SECONDS * num_calls
        return self._explained(answer)

    def _explained(self, result: Result) -> Result:
        if not (result.failure and result.traceback):
            return result
        return replace(result, failure=with_hint(result.failure, self._code.variables))

    @asynccontextmanager
    async def episode(self) -> AsyncIterator[Method]:
        """Yields the way to call the methods of a new instance, which stays in one worker."""
        async with self._spares if (is_alone := _is_alone.get()) else nullcontext():
            worker = await self._choose(lambda worker: worker.num_episodes, is_alone)
            async with self._episode_in(worker) as call:
                yield call

    @asynccontextmanager
    async def _episode_in(self, worker: _Worker) -> AsyncIterator[Method]:
        episode = next(self._episode_ids)
        slots = self._slots if self._is_async else worker.turn

        async def call(method: str, arguments: dict[str, Any]) -> Result:
            await slots.acquire()
            return self._explained(await _holding(slots, worker.call(episode, method, arguments)))

        async def close() -> None:
            await slots.acquire()
            worker.num_episodes -= 1
            await _holding(slots, worker.call(episode, CLOSE, {}))

        worker.num_episodes += 1
        try:
            yield call
        finally:
            self._closing.add(closing := self._teardown.spawn(close()))  # also for an episode that is cancelled
            closing.add_done_callback(self._closing.discard)
        await asyncio.wait([closing])

    async def _choose(self, load: Callable[[_Worker], int], is_alone: bool) -> _Worker:
        async with self._choosing:
            self._workers = [worker for worker in self._workers if not worker.ending]
            fit = [worker for worker in self._workers if worker.is_spare == is_alone and not worker.is_retired]
            if len(fit) < self._max_workers and all(map(load, fit)):
                fit = [await self._add_worker()]
                fit[0].is_spare = is_alone
            return min(fit, key=load)

    async def _add_worker(self) -> _Worker:
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
        code, options = self._code, {"stderr": self._output.pipe, "limit": 2 * MAX_RESULT_BYTES, **pipes}
        process = await spawn("orchestrator.workers.worker", code.variables, inherits=False, **options)
        worker = _Worker(process, code.timeout)
        try:
            worker.send([code.spec, code.kind, code.timeout, code.settings, code.sandbox])
            greeting = await await_greeting(worker.receive(), code.spec, code.variables, self._output)
        except BaseException:
            await worker.end()
            raise
        self._is_async, self.schemas, self._warning = greeting["is_async"], greeting["schemas"], greeting["warning"]
        self.signatures = {name: Signature(**fields) for name, fields in greeting["signatures"].items()}
        self._workers.append(worker)
        self._teardown.spawn(worker.listen())
        return worker

    async def _stop(self) -> None:
        if self._closing:
            await asyncio.wait(self._closing, timeout=CLOSE_SECONDS)
        await asyncio.gather(*(worker.end() for worker in self._workers))


async def await_greeting(message: Awaitable[Any], name: str, variables: dict[str, str], output: WorkerOutput) -> Any:
    """A new process's first message, once the user's code has loaded in it. `message` gives None if it has ended."""
    try:
        greeting = await asyncio.wait_for(message, LOAD_SECONDS)
    except TimeoutError:
        raise InputError(f"{name} did not load within {LOAD_SECONDS} s: see {output.path}") from None
    if not greeting:
        raise InputError(f"{name} ended its process: see {output.path}")
    if "failure" in greeting:
        raise InputError(with_hint(greeting["failure"], variables))
    return greeting


async def _holding(slots: asyncio.Semaphore, result: asyncio.Future[Result]) -> Result:
    """A caller that is cancelled leaves the worker busy, so its slot is free only once the worker answers."""
    result.add_done_callback(lambda _: slots.release())
    return await asyncio.shield(result)


class WorkerPools:
    """All of a run's user code. Environments that name the same code with the same limits share its workers."""

    def __init__(
        self,
        log_path: Path,
        teardown: Teardown,
        private: Sequence[Path] = (),
        *,
        is_deterministic: bool = False,
        is_check: bool = False,
    ) -> None:
        """No sandbox sees the `private` paths. In a check, each call is tried once."""
        self._private = private
        self.output = WorkerOutput(log_path, teardown)
        self.teardown, self.is_deterministic, self.is_check = teardown, is_deterministic, is_check
        self._started: dict[object, WorkerPool] = {}
        self._rooms: dict[object, asyncio.Semaphore] = {}
        self._engines_with_janitor: set[str] = set()

    def room_for_episodes(self, env: EnvConfig) -> AbstractAsyncContextManager[Any]:
        """Holds `max_open_episodes`. Training and evaluation share it where they share an OpenEnv server."""
        if not (limit := env.max_open_episodes):
            return nullcontext()
        return self._rooms.setdefault((env.data, limit), asyncio.Semaphore(limit))

    def sandbox_of(self, env: EnvConfig) -> dict[str, Any]:
        """The keywords of a `Sandbox` for this environment."""
        settings = env.sandbox_settings
        settings = settings.model_copy(update={"hidden": [*settings.hidden, *self._private]})
        return settings.model_dump(mode="json", exclude_defaults=True)

    async def clear_up_containers(self, env: EnvConfig) -> None:
        """From now until the run has ended, those of a worker that is killed."""
        if (engine := find_engine(env.sandbox_settings.engine)).name not in self._engines_with_janitor:
            self._engines_with_janitor.add(engine.name)
            await start_janitor(engine, self.teardown)

    async def load(self, spec: str, kind: Kind, env: EnvConfig, settings: dict[str, Any] | None = None) -> WorkerPool:
        """With the limits of `env`. A "function" is a reward, or another that the model cannot drive."""
        is_driven = kind in ("tool", "environment")
        timeout = env.turn_timeout if is_driven else env.reward_timeout
        timeout = TASK_SECONDS if spec == "harbor" else timeout
        variables = for_what_the_model_drives(env) if is_driven else for_rewards()
        limits = env.max_concurrent_calls, env.max_concurrent_calls if env.first_changed("max_concurrent_calls") else 1
        code = Code(spec, kind, timeout, *limits, settings or {}, self.sandbox_of(env), variables)
        if (key := json.dumps(vars(code), sort_keys=True)) not in self._started:
            self._started[key] = await WorkerPool(code, self).start()
        return self._started[key]
