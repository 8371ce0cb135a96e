"""`ckpt.start_from`: a new run that begins at a checkpoint of another, which it only reads."""

import shutil
from pathlib import Path

from orchestrator.buffer.buffer import Buffer
from orchestrator.checkpoint.manifest import Manifest, read_named_checkpoint
from orchestrator.monitor.metrics_file import INHERITED, read_metrics, write_metrics
from shared.config import Config
from shared.errors import InputError, TandemError
from shared.runtime.files import publishing
from shared.runtime.layout import RunFolder, steps_in
from shared.runtime.logs import log


def read_parent(config: Config, path: Path) -> Manifest:
    manifest = read_named_checkpoint(path, "ckpt.start_from")
    if config.max_steps and config.max_steps <= manifest.step:
        raise InputError(
            f"max_steps: a branch counts on from its checkpoint, so it must be more than {manifest.step}, "
            f"but it is {config.max_steps}"
        )
    return manifest


def check_has_data_left(buffer: Buffer) -> None:
    if buffer.is_finished:
        raise InputError(
            f"epochs: a branch counts on from its checkpoint, which has used up the data at step {buffer.step}. "
            "Raise epochs, or set buffer.from_scratch."
        )


def copy_history(checkpoint: Path, step: int, run: RunFolder) -> None:
    """The parent's metrics and rollouts up to the step, so that the branch's report and audit cover all of it."""
    parent = RunFolder.around(checkpoint)
    try:
        for source, target in zip(parent.step_logs, run.step_logs, strict=True):
            for path in (path for each, path in steps_in(source).items() if each <= step):
                with publishing(target / path.name) as partial:
                    (shutil.copytree if path.is_dir() else shutil.copyfile)(path, partial)
        lines = [line | {INHERITED: 1} for line in read_metrics(parent.metrics) if line["step"] <= step]
        write_metrics(run.metrics, lines)
    except OSError as error:
        raise TandemError(f"cannot copy the history of {parent.root}: {error}") from None
    if len(steps_in(run.rollouts)) < step:
        log.warning(f"{parent.root} lacks rollouts of the steps up to {step}, so `tandem audit` will miss them here")
