"""The user's function or class inside a worker: what it takes, and calling it."""

import inspect
import json
import pkgutil
import re
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from orchestrator.data.binary import as_image_parts
from orchestrator.workers.flow_grpo import ImageReward, add_checkout_to_path
from shared.errors import InputError
from shared.runtime.usercode import load_callable

MAX_RESULT_BYTES = 16 << 20
METHODS = ("reset", "step")  # of an environment's class
CREATE, REWARD, CLOSE = "__init__", "reward", "close"  # the methods of a class of tools that are no tools
EACH = "each"  # in place of a method: several calls of a function
_PLAIN_REWARDS = ("exact_match", "regex", "math", "jpeg_compressibility")
BUILT_IN = {  # by name, so that a worker imports only the one that it runs
    **{name: f"orchestrator.rewards.builtin:{name}" for name in _PLAIN_REWARDS},
    "code": "orchestrator.rewards.code.reward:code",
    "reasoning_gym": "orchestrator.envs.public.reasoning:reasoning_gym",
    "textarena": "orchestrator.envs.public.games:TextArenaGame",
    "textarena_match": "orchestrator.envs.public.matches:play_match",
    "workspace": "orchestrator.envs.workspace:Workspace",
    "harbor": "orchestrator.envs.harbor.workspace:HarborWorkspace",
    "run_agent": "orchestrator.envs.workspace:run_agent",
    "openenv": "orchestrator.envs.public.remote:OpenEnvSession",
}
MODELS = {  # classes that use a model. One worker makes an instance from the reward's `args`, and only it loads torch.
    "image_scorer": "shared.modeling.image_scorer:ImageScorer",
    "classifier": "shared.modeling.text_classifier:TextClassifier",
    "judge": "orchestrator.rewards.judge:Judge",
}
_MODELS_FOR_IMAGES = MODELS | {"judge": "orchestrator.rewards.judge:ImageJudge"}


class Host:
    """`kind` is "function", "image_reward", "tool" or "environment"."""

    def __init__(self, spec: str, kind: str, settings: dict[str, Any]) -> None:
        reward = None
        if spec in MODELS:
            self._target = _load_model(spec, settings, _MODELS_FOR_IMAGES if kind == "image_reward" else MODELS)
        elif kind == "image_reward":
            add_checkout_to_path(spec)
            self._target = (reward := ImageReward(load(spec), settings)).function
        else:
            self._target = load(spec)
        self._kind = kind = "function" if kind == "image_reward" else kind
        self._episodes: dict[int, Any] = {}
        self.has_instances = kind != "function" and inspect.isclass(self._target)
        functions = tools = {"": self._target}
        if kind == "environment":
            functions = _environment_methods(spec, self._target)
        elif kind == "tool" and inspect.isclass(self._target):
            tools = _public_methods(spec, self._target)
            functions = tools | {CREATE: self._target}
        self.is_async = any(map(_is_async, functions.values()))
        offered = {name: each for name, each in tools.items() if kind == "tool" and name not in (REWARD, CLOSE)}
        made = {"factory_args": reward.factory_args} if reward else {}
        self.greeting = {
            "is_async": self.is_async,
            "warning": reward.warning if reward else "",
            "signatures": {name: signature_of(function) | made for name, function in functions.items()},
            "schemas": [_tool_schema(f"{spec}.{name}".removesuffix("."), each) for name, each in offered.items()],
        }
        if kind == "tool" and not inspect.isclass(self._target):
            self._target = _validated(self._target)

    def call(self, episode: int | None, method: str, arguments: dict[str, Any]) -> Any:
        if episode is None:
            if method == EACH:
                return list(map(self._timed_call, arguments["calls"]))
            return _call_function(self._target, arguments) if self._kind == "function" else self._target(**arguments)
        if method == CLOSE:
            return getattr(self._episodes.pop(episode, None), CLOSE, lambda: None)()
        if method == CREATE:
            self._episodes[episode] = self._target(**arguments)
            return None
        if method == "reset" and self._kind == "environment":
            self._episodes[episode] = self._target()
        function = getattr(self._episodes[episode], method)
        return (_validated(function) if self._kind == "tool" else function)(**arguments)

    def _timed_call(self, arguments: dict[str, Any]) -> dict[str, Any]:
        start = time.perf_counter()
        return {"value": self.call(None, "", arguments), "seconds": time.perf_counter() - start}

    def encode(self, method: str, value: Any) -> str:
        if method == CLOSE:
            value = None
        elif self._kind == "tool" and method != REWARD and not isinstance(value, str):
            value = as_image_parts(value) or json.dumps(value, ensure_ascii=False, default=str)
        if len(text := json.dumps(value, default=plain)) > MAX_RESULT_BYTES:
            raise ValueError(f"its result is over {MAX_RESULT_BYTES >> 20} MiB")
        return f'"value": {text}'


def load(spec: str) -> Any:
    return pkgutil.resolve_name(BUILT_IN[spec]) if spec in BUILT_IN else load_callable(spec)


def _environment_methods(spec: str, kind: Any) -> dict[str, Any]:
    if not (inspect.isclass(kind) and all(hasattr(kind, name) for name in METHODS)):
        raise InputError(f"{spec} should be a class with the methods `reset` and `step`")
    if needed := signature_of(kind)["required"]:
        raise InputError(f"{spec} is made with no arguments, but needs {needed[0]!r}. Let `reset` take it.")
    blank = object.__new__(kind)
    return {name: getattr(blank, name) for name in METHODS}


def _public_methods(spec: str, kind: Any) -> dict[str, Any]:
    blank = object.__new__(kind)
    names = [name for name, _ in inspect.getmembers(kind, inspect.isroutine) if not name.startswith("_")]
    if not set(names) - {REWARD, CLOSE}:
        raise InputError(f"{spec} has no public method that could be a tool")
    return {name: getattr(blank, name) for name in names}


def _load_model(spec: str, settings: dict[str, Any], classes: dict[str, str]) -> Any:
    kind = pkgutil.resolve_name(classes[spec])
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


def signature_of(function: Any) -> dict[str, Any]:
    parameters = list(inspect.signature(function).parameters.values())
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if parameters and all(each.kind is each.VAR_POSITIONAL for each in parameters):
        raise InputError(f"{function.__name__} takes only *{parameters[0].name}, but arguments are passed by name")
    return {
        "required": [each.name for each in named if each.default is each.empty],
        "optional": [each.name for each in named if each.default is not each.empty],
        "takes_all": any(each.kind is each.VAR_KEYWORD for each in parameters),
    }


def _validated(tool: Any) -> Any:
    import pydantic  # only tools need it, and it would be a quarter of a reward's start

    return pydantic.validate_call(tool)


def _tool_schema(spec: str, function: Any) -> dict[str, Any]:
    """In the form that chat templates take."""
    import pydantic

    try:
        parameters = pydantic.TypeAdapter(function).json_schema()
    except (pydantic.PydanticUserError, NameError) as error:
        raise InputError(f"{spec} has arguments that JSON cannot describe: {error}") from None
    parameters.pop("additionalProperties", None)
    for each in parameters.setdefault("properties", {}).values():
        each.pop("title", None)
    described = {"name": re.split("[:.]", spec)[-1], "description": inspect.getdoc(function) or ""}
    return {"type": "function", "function": described | {"parameters": parameters}}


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


def plain(value: Any) -> Any:
    """Arrays and tensors as lists, and fractions and the like as floats."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__float__"):
        return float(value)
    raise TypeError(f"its result holds a {type(value).__name__}")
