"""Where everything lies in a run folder."""

import re
from dataclasses import dataclass
from pathlib import Path

KEEP_MARK = ".keep"
SPARE_EXPORT = "spare.partial"  # a resume clears away all that ends like this
_STEP = re.compile(r"step_(\d+)(\.parquet)?")


@dataclass(frozen=True)
class RunFolder:
    """The paths in a run folder."""

    root: Path

    @property
    def config(self) -> Path:
        return self.root / "config.toml"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def recoveries(self) -> Path:
        return self.root / "recoveries.jsonl"

    @property
    def identity(self) -> Path:
        return self.root / "run.json"

    @property
    def lock(self) -> Path:
        return self.root / ".lock"

    @property
    def trainer_address(self) -> Path:
        return self.root / ".trainer.json"

    @property
    def trainer_failure(self) -> Path:
        """What brought the trainer down, left for the orchestrator to show."""
        return self.root / "logs" / "trainer.failure"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def weights(self) -> Path:
        return self.root / "weights"

    @property
    def spare_export(self) -> Path:
        """An export that the servers have left behind, for the trainer to write the next one over."""
        return self.weights / SPARE_EXPORT

    @property
    def rollouts(self) -> Path:
        return self.root / "rollouts"

    @property
    def train_images(self) -> Path:
        return self.root / "images" / "train"

    @property
    def eval_images(self) -> Path:
        return self.root / "images" / "eval"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def tensorboard(self) -> Path:
        return self.root / "tensorboard"

    def log(self, process: str) -> Path:
        return self.root / "logs" / f"{process}.log"

    def checkpoint_at(self, step: int) -> Path:
        return self.checkpoints / f"step_{step}"

    def weights_at(self, step: int) -> Path:
        return self.weights / f"step_{step}"

    def rollouts_at(self, step: int) -> Path:
        return self.rollouts / f"step_{step}.parquet"

    def superseded(self, attempt: int) -> "RunFolder":
        """Where a resume puts the steps that it rewinds."""
        return RunFolder(self.root / "superseded" / f"attempt_{attempt}")


def steps_in(folder: Path) -> dict[int, Path]:
    """The published `step_N` entries of a folder, in rising order."""
    matches = ((_STEP.fullmatch(path.name), path) for path in folder.glob("step_*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def is_kept(weights: Path) -> bool:
    """Whether these weights are the user's to keep, and not just on their way to the servers."""
    return (weights / KEEP_MARK).exists()
