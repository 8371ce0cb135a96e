"""A process that runs one function or class of the user's: a line of JSON in for each call, and a line out.

Plain code runs on the main thread, so it may use signals. Async code has many calls open at once.
"""

import asyncio
import faulthandler
import inspect
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, TextIO

import pydantic

from orchestrator.workers import binary
from orchestrator.workers.host import Host
from orchestrator.workers.results import LATE
from shared.errors import InputError
from shared.runtime.processes import run_program


class _Overdue(BaseException):
    """No `except Exception` of the user's catches this."""


def work() -> None:
    calls, results = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the user's code prints goes to the log
    sys.stdout = sys.stderr = open(2, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
    spec, kind, timeout, settings = json.loads(calls.readline())
    try:
        host = Host(spec, kind, settings)
    except InputError as error:
        results.write(json.dumps({"failure": str(error)}) + "\n")
        return
    results.write(json.dumps(host.greeting) + "\n")

    def send(call_id: int, member: str) -> None:
        results.write(f'{{"id": {call_id}, {member}}}\n')

    if host.is_async:
        asyncio.run(_serve_async(host, calls, send, timeout))
    else:
        _serve(host, calls, send, timeout)


def _serve(host: Host, calls: TextIO, send: Callable[[int, str], None], timeout: float) -> None:
    def interrupt(signum: int, frame: object) -> NoReturn:
        raise _Overdue

    runner = asyncio.Runner()
    for line in calls:
        call_id, *call = json.loads(line)
        # The timer spares the worker's other episodes. If the code takes the timer over or is deaf to it, the
        # process ends, even if the orchestrator is no longer there to end it.
        faulthandler.dump_traceback_later(timeout + 1, exit=True)
        signal.signal(signal.SIGALRM, interrupt)
        start = time.perf_counter()
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, timeout)
                value = host.call(*_unpacked(line, call))  # a plain decorator can hide an async function
                result = host.encode(call[1], runner.run(value) if inspect.iscoroutine(value) else value)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except (Exception, SystemExit, _Overdue) as error:
            result = _failure(error, timeout if isinstance(error, _Overdue) else None)
        faulthandler.cancel_dump_traceback_later()
        send(call_id, f'{result}, "seconds": {time.perf_counter() - start:f}')


async def _serve_async(host: Host, calls: TextIO, send: Callable[[int, str], None], timeout: float) -> None:
    async def answer(line: str) -> None:
        call_id, *call = json.loads(line)
        try:
            async with asyncio.timeout(timeout) as limit:
                value = host.call(*_unpacked(line, call))
                result = host.encode(call[1], await value if inspect.isawaitable(value) else value)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            result = _failure(error, timeout if limit.expired() else None)
        send(call_id, result)

    async with asyncio.TaskGroup() as tasks:
        while line := await asyncio.to_thread(calls.readline):
            tasks.create_task(answer(line))


def _unpacked(line: str, call: list[Any]) -> list[Any]:
    return json.loads(line, object_hook=binary.unpack)[1:] if binary.PREFIX in line else call


def _failure(error: BaseException, passed_limit: float | None) -> str:
    traceback.print_exception(error, file=sys.stderr)
    said = str(error)
    if isinstance(error, pydantic.ValidationError):
        said = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
    text = f"{LATE} {passed_limit:g} s" if passed_limit else f"raised {type(error).__name__}: {said}"
    return f'"failure": {json.dumps(text[:1000].encode(errors="replace").decode())}'


if __name__ == "__main__":
    run_program(work, outlive_sigterm_as_child=True)
