"""`tandem.train`: a whole run of `rl`, from a script or a notebook."""

import os
import re
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.monitor.diagnosis import diagnose
from orchestrator.monitor.metrics_file import is_evaluation, is_step, read_metrics
from shared.config import Config
from shared.config.adapters import with_adapters_merged
from shared.config.handover import popen_with_config
from shared.config.sources import load_config, output_dir_of
from shared.errors import InputError, Stopped, TandemError
from shared.runtime.layout import RunFolder, is_kept, steps_in
from shared.runtime.logs import log
from shared.runtime.processes import stop_signals
from tandem.inputs import as_files

_TRL_ARGUMENTS = {"train_dataset": "data", "eval_dataset": "eval_data", "reward_funcs": "reward"}


@dataclass(frozen=True)
class Run:
    """What a run has left in its folder."""

    folder: Path

    def __post_init__(self) -> None:
        if not Path(self.folder).is_dir():
            raise InputError(f"there is no run folder {self.folder}")

    @property
    def model(self) -> Path | None:
        """The last weights that were kept."""
        return next(filter(is_kept, reversed(steps_in(self._paths.weights).values())), None)

    @property
    def best(self) -> Path | None:
        """With `ckpt.keep_best`, the weights that scored best."""
        return self._paths.best if self._paths.best.exists() else None

    @property
    def report(self) -> Path:
        return self._paths.report

    @property
    def steps(self) -> list[dict[str, Any]]:
        """The metrics of each step."""
        return list(filter(is_step, read_metrics(self._paths.metrics)))

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        return list(filter(is_evaluation, read_metrics(self._paths.metrics)))

    @property
    def diagnosis(self) -> list[str]:
        """What went wrong, if anything."""
        return list(map(str, diagnose(read_metrics(self._paths.metrics))))

    @property
    def _paths(self) -> RunFolder:
        return RunFolder(Path(self.folder))


def train(
    model: str | Path | Mapping[str, Any] | None = None,
    data: Any = None,
    reward: Any = None,
    *,
    eval_data: Any = None,
    env: Mapping[str, Any] | None = None,
    config: str | Path | Sequence[str | Path] | None = None,
    **settings: Any,
) -> Run:
    """Train until the run ends, and show its log. An interrupt or SIGTERM stops it with a checkpoint.

    `data` and `eval_data` are each a list of rows or prompts, a `Dataset` or a path. `reward` is a function, a built-in
    reward's name or a list of them, and `env` has any other keys of [[env]]. `settings` are the config's keys and
    tables, and they beat those of `config`, which names TOML files and recipes.
    """
    files = _config_files(config)
    if wrong := sorted(settings.keys() & _TRL_ARGUMENTS):
        raise InputError(f"{wrong[0]}: this argument is called `{_TRL_ARGUMENTS[wrong[0]]}` here")
    settings = {key: value for key, value in settings.items() if value is not None or key not in ("output_dir", "eval")}
    for key, table, example in (("eval", settings.get("eval"), '"interval": 10'), ("env", env, '"max_turns": 4')):
        if not isinstance(table, Mapping | None):
            raise InputError(f"{key}: should be a dict, as {{{example}}}, but it is {table!r:.80}")
    if model is not None:
        if not isinstance(model, str | Path | Mapping):
            raise InputError(
                "model: should be a hub id or a folder. Write a loaded model with `save_pretrained` first."
            )
        settings["model"] = model if isinstance(model, Mapping) else {"name": model}
    if data is None and (reward is not None or env or eval_data is not None):
        raise InputError("reward, env and eval_data go with `data`, which is not given")
    table = {**(env or {}), **({} if reward is None else {"reward": reward})}
    if data is not None:
        settings["env"] = [table | {"data": data}]
    if eval_data is not None:
        settings["eval"] = {**settings.get("eval", {}), "env": [table | {"data": eval_data}]}
    run = RunFolder(output_dir_of(files, os.environ, settings))
    try:
        tables = as_files(settings, run.inputs)
    except OSError as error:
        raise InputError(f"output_dir: cannot write in {run.root}: {error.strerror}") from None
    resolved = load_config(files, [], os.environ, tables)
    if data is not None and eval_data is None and resolved.eval.env and "env" not in settings.get("eval", {}):
        log.warning("The evaluation keeps the config's own data and reward. To use `reward` for it, give `eval_data`.")
    _launch(with_adapters_merged(resolved))
    return Run(run.root)


def _config_files(config: str | Path | Sequence[str | Path] | None) -> list[Path]:
    is_several = isinstance(config, Sequence | None) and not isinstance(config, str)
    files: Any = (config or []) if is_several else [config]
    if not all(isinstance(each, str | Path) for each in files):
        raise InputError("config: names TOML files and recipes. Pass a dict of settings as `**settings`.")
    return [Path(each).expanduser() for each in files]


def _launch(config: Config) -> None:
    """In a process of its own, since a notebook has an event loop already.

    Whatever would end this script stops the run instead, and takes its course once the run has saved.
    """
    last_lines = deque[str](maxlen=200)
    interruption: BaseException | None = None
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = popen_with_config("tandem.launcher", config, {}, **pipes)
    with _fatal_signals_held_back(process), process:
        assert process.stdout
        while process.returncode is None:
            try:
                for line in process.stdout:
                    last_lines.append(line.decode(errors="replace"))
                    with suppress(OSError):  # the terminal or the pipe may have closed
                        print(last_lines[-1], end="", flush=True)  # a notebook shows only what goes through sys.stdout
                process.wait()
            except BaseException as error:  # also from a signal handler of the script's own
                interruption = interruption or error
                process.send_signal(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
    if interruption:
        raise interruption
    if process.returncode - 128 in stop_signals():
        raise Stopped(process.returncode - 128)
    if process.returncode:
        *before, message = re.split(r"(?m)^(?:[\d:]+ )?error: ", "".join(last_lines))
        kind = InputError if process.returncode == InputError.exit_code else TandemError
        raise kind(message.strip() if before else f"the run ended with the exit code {process.returncode}")


@contextmanager
def _fatal_signals_held_back(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """A signal that the script has no handler for goes to `process` now, and to the script after the block."""
    is_main_thread = threading.current_thread() is threading.main_thread()  # no other may set a handler
    fatal = [signum for signum in stop_signals() if is_main_thread and signal.getsignal(signum) is signal.SIG_DFL]
    received: list[int] = []

    def pass_on(signum: int, frame: object) -> None:
        received.append(signum)
        process.send_signal(signum)

    for signum in fatal:
        signal.signal(signum, pass_on)
    try:
        yield
    finally:
        for signum in fatal:
            signal.signal(signum, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
