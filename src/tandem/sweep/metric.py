"""Finding a misspelt `--metric`: by the config where that can tell, and otherwise by what the runs have logged."""

import asyncio
import difflib
from pathlib import Path

from orchestrator.monitor.metrics_file import is_evaluation, is_step, read_metrics
from shared.config import Config
from shared.errors import InputError
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log
from tandem.sweep.record import Record

POLL_SECONDS = 1.0


def check_environment(metric: str | None, config: Config) -> None:
    """The rest of a name can come from the user's own code, so only a run can tell."""
    for prefix, table, envs in (("eval/", "eval.env", config.eval.env), ("env/", "env", config.env)):
        names = [env.name for env in envs]
        if metric and metric.startswith(prefix) and metric.split("/")[1] not in names:
            raise InputError(f"--metric: {metric} names no [[{table}]]. They are: {', '.join(names) or 'none'}")


def logged_names(root: Path, record: Record) -> set[str]:
    """Of the evaluations if the sweep's metric is of one, and otherwise of the steps."""
    is_wanted = is_evaluation if (record.metric or "").startswith("eval/") else is_step
    lines = (line for entry in record.runs for line in read_metrics(RunFolder(root / entry.folder).metrics))
    return {name for line in filter(is_wanted, lines) for name in line}


def complaint(metric: str | None, names: set[str]) -> str | None:
    """None also while nothing has been logged."""
    if not metric or not names or metric in names:
        return None
    nearest = difflib.get_close_matches(metric, names, 3, 0)
    return (
        f"--metric: no run has logged {metric}. The nearest are {', '.join(nearest)}. "
        "The same command with another --metric keeps all training."
    )


async def warn_at_the_first_line(root: Path, record: Record) -> None:
    """It only warns, since some metrics come later in a run, or only at some points of the grid. It never returns."""
    if record.metric:
        while not (names := logged_names(root, record)):
            await asyncio.sleep(POLL_SECONDS)
        if text := complaint(record.metric, names):
            log.warning(f"{text} The sweep goes on, since the metric may yet come.")
    await asyncio.Event().wait()
