"""Where everything lies in a run folder."""

import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

KEEP_MARK = ".keep"
SPARE_EXPORT = "spare.partial"  # a resume clears away all that ends like this
_STEP = re.compile(r"step_(\d+)(\.parquet)?")


class Identity(msgspec.Struct):
    """The content of run.json."""

    run: str
    attempt: int = 0  # how many times the run has started
    has_checkpointed: bool = False


@dataclass(frozen=True)
class RunFolder:
    """The paths in a run folder."""

    root: Path

    @classmethod
    def around(cls, checkpoint: Path) -> "RunFolder":
        """The one that this checkpoint lies in."""
        return cls(checkpoint.absolute().parent.parent)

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
    def starting_model(self) -> Path:
        """The run's own copy of a model that was made from an adapter."""
        return self.root / "starting_model"

    @property
    def spare_export(self) -> Path:
        """An export that the servers have left behind, for the trainer to write the next one over."""
        return self.weights / SPARE_EXPORT

    @property
    def best(self) -> Path:
        """A link to the newest folder in `best_so_far`."""
        return self.weights / "best"

    @property
    def best_so_far(self) -> Path:
        return self.weights / "best_so_far"

    @property
    def evaluations(self) -> Path:
        return self.root / "evaluations"

    @property
    def inputs(self) -> Path:
        """The data and the functions that `tandem.train` was given."""
        return self.root / "inputs"

    @property
    def states(self) -> Path:
        """What a loop of the user's own writes with `save_state`."""
        return self.root / "states"

    @property
    def models(self) -> Path:
        """What such a loop writes with `save_model`."""
        return self.root / "models"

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

    def earlier_config(self, attempt: int) -> Path:
        """A config that a later start has replaced, by the last start that used it."""
        return self.root / "earlier_configs" / f"attempt_{attempt}.toml"

    def log(self, process: str) -> Path:
        return self.root / "logs" / f"{process}.log"

    def checkpoint_at(self, step: int) -> Path:
        return self.checkpoints / f"step_{step}"

    def weights_at(self, step: int) -> Path:
        return self.weights / f"step_{step}"

    def rollouts_at(self, step: int) -> Path:
        return self.rollouts / f"step_{step}.parquet"

    def evaluation_at(self, step: int) -> Path:
        return self.evaluations / f"step_{step}.parquet"

    @property
    def step_logs(self) -> tuple[Path, ...]:
        """The folders that record what happened, with a `step_N` for each step that they cover."""
        return self.rollouts, self.evaluations, self.train_images, self.eval_images

    def superseded(self, attempt: int) -> "RunFolder":
        """Where a resume puts the steps that it rewinds."""
        return RunFolder(self.root / "superseded" / f"attempt_{attempt}")


def steps_in(folder: Path) -> dict[int, Path]:
    """The published `step_N` entries of a folder, in rising order."""
    matches = ((_STEP.fullmatch(path.name), path) for path in folder.glob("step_*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def origin_note(data: Path) -> Path:
    """Beside data in `inputs`: a file that names the folder which the rows' relative paths start from."""
    return Path(f"{data}.origin")


def is_kept(weights: Path) -> bool:
    """Whether these weights are the user's to keep, and not just on their way to the servers."""
    return (weights / KEEP_MARK).exists()
