"""A process that runs one function or class of the user's: a line of JSON in for each call, and a line out.

Plain code runs on the main thread, so it may use signals. Async code has many calls open at once.
"""

import asyncio
import faulthandler
import inspect
import json
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn, TextIO

import pydantic

from orchestrator.envs.builtin_rewards import BUILT_IN, MODELS
from orchestrator.workers import binary
from shared.errors import InputError
from shared.runtime.processes import run_program
from shared.runtime.usercode import load_callable

MAX_RESULT_BYTES = 16 << 20
METHODS = ("reset", "step")  # of an environment's class


class _Overdue(BaseException):
    """No `except Exception` of the user's catches this."""


class _Host:
    """`kind` is "function", "tool" or "environment"."""

    def __init__(self, spec: str, kind: str, settings: dict[str, Any]) -> None:
        self._target = _load_model(spec, settings) if spec in MODELS else BUILT_IN.get(spec) or load_callable(spec)
        self._kind = kind
        self._episodes: dict[int, Any] = {}
        functions = {"": self._target}
        if kind == "environment":
            if not (inspect.isclass(self._target) and all(hasattr(self._target, name) for name in METHODS)):
                raise InputError(f"{spec} should be a class with the methods `reset` and `step`")
            if needed := _signature(self._target)["required"]:
                raise InputError(f"{spec} is made with no arguments, but needs {needed[0]!r}. Let `reset` take it.")
            blank = object.__new__(self._target)
            functions = {name: getattr(blank, name) for name in METHODS}
        self.is_async = any(map(_is_async, functions.values()))
        self.greeting = {
            "is_async": self.is_async,
            "signatures": {name: _signature(function) for name, function in functions.items()},
            "schema": _tool_schema(spec, self._target) if kind == "tool" else None,
        }
        if kind == "tool":
            self._target = pydantic.validate_call(self._target)

    def call(self, episode: int | None, method: str, arguments: dict[str, Any]) -> Any:
        if method == "each":
            return [self.call(None, "", each) for each in arguments["calls"]]
        if episode is None:
            return _call_function(self._target, arguments) if self._kind == "function" else self._target(**arguments)
        if method == "close":
            self._episodes.pop(episode, None)
            return None
        if method == "reset":
            self._episodes[episode] = self._target()
        return getattr(self._episodes[episode], method)(**arguments)

    def encode(self, value: Any) -> str:
        if self._kind == "tool" and not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False, default=str)
        if len(text := json.dumps(value, default=_plain)) > MAX_RESULT_BYTES:
            raise ValueError(f"its result is over {MAX_RESULT_BYTES >> 20} MiB")
        return f'"value": {text}'


def work() -> None:
    calls, results = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the user's code prints goes to the log
    sys.stdout = sys.stderr = open(2, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
    spec, kind, timeout, settings = json.loads(calls.readline())
    try:
        host = _Host(spec, kind, settings)
    except InputError as error:
        results.write(json.dumps({"failure": str(error)}) + "\n")
        return
    results.write(json.dumps(host.greeting) + "\n")

    def send(call_id: int | None, member: str) -> None:
        if call_id is not None:
            results.write(f'{{"id": {call_id}, {member}}}\n')

    if host.is_async:
        asyncio.run(_serve_async(host, calls, send, timeout))
    else:
        _serve(host, calls, send, timeout)


def _serve(host: _Host, calls: TextIO, send: Callable[[int | None, str], None], timeout: float) -> None:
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
                result = host.encode(runner.run(value) if inspect.iscoroutine(value) else value)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except (Exception, SystemExit, _Overdue) as error:
            result = _failure(error, timeout if isinstance(error, _Overdue) else None)
        faulthandler.cancel_dump_traceback_later()
        send(call_id, f'{result}, "seconds": {time.perf_counter() - start:f}')


async def _serve_async(host: _Host, calls: TextIO, send: Callable[[int | None, str], None], timeout: float) -> None:
    async def answer(line: str) -> None:
        call_id, *call = json.loads(line)
        try:
            async with asyncio.timeout(timeout) as limit:
                value = host.call(*_unpacked(line, call))
                result = host.encode(await value if inspect.isawaitable(value) else value)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            result = _failure(error, timeout if limit.expired() else None)
        send(call_id, result)

    async with asyncio.TaskGroup() as tasks:
        while line := await asyncio.to_thread(calls.readline):
            tasks.create_task(answer(line))


def _load_model(spec: str, settings: dict[str, Any]) -> Any:
    kind = pkgutil.resolve_name(MODELS[spec])
    try:
        inspect.signature(kind).bind(**settings)
    except TypeError as error:
        names = ", ".join(inspect.signature(kind).parameters)
        raise InputError(f"the reward {spec}: {error}. Its `args` are {names}") from None
    try:
        return kind(**settings)
    except Exception as error:  # a model can be unfit in any way
        raise InputError(f"the reward {spec} cannot use {settings['model']}: {error}") from None


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _signature(function: Any) -> dict[str, Any]:
    parameters = list(inspect.signature(function).parameters.values())
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if parameters and all(each.kind is each.VAR_POSITIONAL for each in parameters):
        raise InputError(f"{function.__name__} takes only *{parameters[0].name}, but arguments are passed by name")
    return {
        "required": [each.name for each in named if each.default is each.empty],
        "optional": [each.name for each in named if each.default is not each.empty],
        "takes_all": any(each.kind is each.VAR_KEYWORD for each in parameters),
    }


def _tool_schema(spec: str, function: Any) -> dict[str, Any]:
    """In the form that chat templates take."""
    try:
        parameters = pydantic.TypeAdapter(function).json_schema()
    except (pydantic.PydanticUserError, NameError) as error:
        raise InputError(f"{spec} has arguments that JSON cannot describe: {error}") from None
    parameters.pop("additionalProperties", None)
    for each in parameters.setdefault("properties", {}).values():
        each.pop("title", None)
    described = {"name": spec.rpartition(":")[2], "description": inspect.getdoc(function) or ""}
    return {"type": "function", "function": described | {"parameters": parameters}}


def _unpacked(line: str, call: list[Any]) -> list[Any]:
    return json.loads(line, object_hook=binary.unpack)[1:] if binary.PREFIX in line else call


def _call_function(function: Any, arguments: dict[str, Any]) -> Any:
    """Makes the arguments that JSON cannot carry. With `log_metric`, the result is [its value, what it logged]."""
    logged: list[tuple[str, Any]] = []
    makers: dict[str, Callable[[Any], Any]] = {
        "trainer_state": lambda fields: SimpleNamespace(**fields),
        "log_extra": lambda _: print,
        "log_metric": lambda _: lambda name, value: logged.append((str(name), value)),
    }
    value = function(**arguments | {name: make(arguments[name]) for name, make in makers.items() if name in arguments})

    async def when_done() -> list[Any]:
        return [await value, logged]

    if "log_metric" not in arguments:
        return value
    return when_done() if inspect.isawaitable(value) else [value, logged]


def _plain(value: Any) -> Any:
    """Arrays and tensors as lists, and fractions and the like as floats."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__float__"):
        return float(value)
    raise TypeError(f"its result holds a {type(value).__name__}")


def _failure(error: BaseException, passed_limit: float | None) -> str:
    traceback.print_exception(error, file=sys.stderr)
    said = str(error)
    if isinstance(error, pydantic.ValidationError):
        said = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
    text = f"took more than {passed_limit:g} s" if passed_limit else f"raised {type(error).__name__}: {said}"
    return f'"failure": {json.dumps(text[:1000].encode(errors="replace").decode())}'


if __name__ == "__main__":
    run_program(work, outlive_sigterm_as_child=True)
