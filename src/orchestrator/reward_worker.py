"""A process that runs one reward function: a line of JSON in for each call, and a line out.

A plain function runs on the main thread, so it may use signals. An async one has many calls open at once.
"""

import asyncio
import faulthandler
import inspect
import json
import math
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, TextIO

from shared.errors import InputError
from shared.processes import run_program
from shared.usercode import load_callable


def work() -> None:
    calls, results = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the function prints goes to the log

    def send(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=results, flush=True)

    setup = json.loads(calls.readline())
    try:
        function = load_callable(setup["function"])
    except InputError as error:
        send({"failure": str(error)})
        return
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    send(
        {
            "is_async": is_async,
            "required": [each.name for each in named if each.default is each.empty],
            "optional": [each.name for each in named if each.default is not each.empty],
            "takes_all": any(each.kind is each.VAR_KEYWORD for each in parameters),
        }
    )
    if is_async:
        asyncio.run(_serve_async(function, calls, send, setup["timeout"]))
        return
    for line in calls:
        call_id, arguments = json.loads(line)
        # This logs where a call is stuck, and ends it even if the orchestrator is no longer there to.
        faulthandler.dump_traceback_later(setup["timeout"], exit=True)
        try:
            result = _checked(function(**arguments))
        except Exception as error:
            result = _failure(error)
        faulthandler.cancel_dump_traceback_later()
        send({"id": call_id, **result})


async def _serve_async(function: Any, calls: TextIO, send: Callable[[dict[str, Any]], None], timeout: float) -> None:
    async def answer(call_id: int, arguments: dict[str, Any]) -> None:
        try:
            async with asyncio.timeout(timeout) as limit:
                result = _checked(await function(**arguments))
        except Exception as error:
            result = {"failure": f"took more than {timeout:g} s"} if limit.expired() else _failure(error)
        send({"id": call_id, **result})

    async with asyncio.TaskGroup() as tasks:
        while line := await asyncio.to_thread(calls.readline):
            tasks.create_task(answer(*json.loads(line)))


def _checked(value: Any) -> dict[str, Any]:
    if value is None:
        return {"failure": "returned None"}
    if not hasattr(value, "__float__"):
        return {"failure": f"returned a {type(value).__name__}, not a number"}
    return {"value": float(value)} if math.isfinite(value) else {"failure": f"returned {float(value)}"}


def _failure(error: Exception) -> dict[str, Any]:
    traceback.print_exception(error, file=sys.stderr)
    return {"failure": f"raised {type(error).__name__}: {error}"[:300].encode(errors="replace").decode()}


if __name__ == "__main__":
    run_program(work, outlive_sigterm_as_child=True)
