"""`tandem sweep`: a run for each point of a grid, in one folder, and their ranking."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shared.config import Config
from shared.config.adapters import with_adapters_merged
from shared.config.paths import missing_files
from shared.errors import InputError
from shared.runtime.cores import usable_cores
from shared.runtime.layout import RunFolder, steps_in
from shared.runtime.logs import log, printable
from shared.runtime.placement import visible_gpus
from shared.runtime.tasks import first_of
from tandem.launcher import check_can_start
from tandem.sweep.grid import Point, describe, points_of, read_axes
from tandem.sweep.metric import check_environment, complaint, logged_names, warn_at_the_first_line
from tandem.sweep.ranking import Ranking
from tandem.sweep.record import Entry, Record, hashes_of
from tandem.sweep.report import print_ranking, write_sweep_report
from tandem.sweep.runner import Runner, claim
from tandem.sweep.slots import Slot, divide


@dataclass(frozen=True)
class Options:
    """The command's own flags."""

    over: Sequence[str]
    parallel: int | None = None
    metric: str | None = None
    minimize: bool = False
    dry_run: bool = False


def sweep(args: Sequence[str], options: Options) -> bool:
    """`args` give the base config, as for `rl`. Returns whether every run has finished."""
    points = points_of(args, read_axes(options.over, args))
    root = points[0].config.output_dir
    if RunFolder(root).identity.exists():
        raise InputError(f"output_dir: {root} holds a single run. Give the sweep another, with --output-dir.")
    slots = _checked_slots(points, options)
    if options.dry_run:
        record = _planned(root, args, points, options, slots)
        for entry in record.runs:
            print(printable(f"{describe(entry.values)}: {entry.state}, in {root / entry.folder}"))
        if text := complaint(record.metric, logged_names(root, record)):
            log.warning(text)
        return True
    with claim(root) as (lock, beacon):
        record = _planned(root, args, points, options, slots)
        pairs = zip(record.runs, points, strict=True)
        runs = [(entry, _config_of(point, entry)) for entry, point in pairs if entry.state != "finished"]

        def save() -> None:
            record.write(root)
            try:
                write_sweep_report(root, Ranking(root, record), RunFolder(root).report)
            except Exception as error:  # the runs are not the worse for it
                log.warning(f"The report is not up to date: {error}")

        save()
        try:
            asyncio.run(first_of(Runner(runs, lock, beacon, save).run(slots), warn_at_the_first_line(root, record)))
        finally:
            print_ranking(Ranking(root, record))
            print(printable(f"The report is {RunFolder(root).report}"))
        if text := complaint(record.metric, logged_names(root, record)):
            raise InputError(text)
        if num_left := sum(entry.state != "finished" for entry in record.runs):
            beacon.end(1, f"{num_left} failed or stopped")
    return not num_left


def report_sweep(root: Path, path: Path) -> None:
    """For `tandem report`, also while the sweep runs."""
    write_sweep_report(root, ranking := Ranking(root, Record.read(root)), path)
    print_ranking(ranking)


def _checked_slots(points: list[Point], options: Options) -> list[Slot]:
    if options.parallel is not None and options.parallel < 1:
        raise InputError("--parallel: should be 1 or more")
    gpus = visible_gpus()
    for point in points:
        try:
            if missing := missing_files(point.config):
                raise InputError(f"{missing[0]} does not exist")
            check_can_start(point.config, gpus)
            check_environment(options.metric, point.config)
        except InputError as error:
            raise InputError(f"with {describe(point.values)}: {error}") from None
    return divide([point.config for point in points], gpus, sorted(usable_cores()), options.parallel)


def _planned(root: Path, args: Sequence[str], points: list[Point], options: Options, slots: list[Slot]) -> Record:
    record = Record.read(root)
    record.take_grid(root, args, points)
    record.metric, record.minimize = options.metric, options.minimize
    pairs = zip(record.runs, points, strict=True)
    for path in sorted({path for entry, point in pairs for path, _ in entry.files.items() - hashes_of(point).items()}):
        log.warning(f"{path} has changed since some of the runs began, so they may not compare with the rest")
    num_finished = sum(entry.state == "finished" for entry in record.runs)
    log.info(f"Runs in the grid: {len(points)}. Finished: {num_finished}. At once: {len(slots)}.")
    return record


def _config_of(point: Point, entry: Entry) -> Config:
    """With a place of its own for all that it writes, and set to go on from its latest checkpoint, if it has one."""
    config = point.config.model_copy(deep=True)
    config.output_dir /= entry.folder
    if config.ckpt.mirror:
        config.ckpt.mirror += f"/{entry.folder}"
    if config.log.wandb and config.log.wandb.name:
        config.log.wandb.name += f"-{entry.folder}"
    config.ckpt.resume_step = "latest"
    has_checkpoint = bool(steps_in(RunFolder(config.output_dir).checkpoints))
    return with_adapters_merged(config.resuming("latest") if has_checkpoint else config)
