"""Where everything lies in a run folder."""

import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

KEEP_MARK = ".keep"
EMA_MARK = ".ema"  # in kept weights that are a moving average
ROLES = "roles"  # in exported weights
SPARE_EXPORT = "spare.partial"  # a resume clears away all that ends like this
_STEP = re.compile(r"step_(\d+)(\.parquet)?")


class Identity(msgspec.Struct):
    """The content of run.json."""

    run: str
    attempt: int = 0  # how many times the run has started
    has_checkpointed: bool = False


class _Entry:
    """A path in the run folder, as an attribute of `RunFolder`."""

    def __init__(self, relative: str) -> None:
        self._relative = relative

    def __get__(self, run: "RunFolder | None", owner: type) -> Path:
        return run.root / self._relative if run else Path(self._relative)


@dataclass(frozen=True)
class RunFolder:
    """The paths in a run folder."""

    root: Path

    config = _Entry("config.toml")
    metrics = _Entry("metrics.jsonl")
    recoveries = _Entry("recoveries.jsonl")
    changes = _Entry("changes.jsonl")  # by `tandem set`
    identity = _Entry("run.json")
    lock = _Entry(".lock")
    status = _Entry(".status.json")
    status_lock = _Entry(".status.lock")
    requests = _Entry(".requests.jsonl")  # from `tandem stop` and `tandem set`
    roster = _Entry("servers.txt")  # those that join and leave
    roster_status = _Entry(".servers.json")
    mirror_ids = _Entry(".mirror")  # which commits in `ckpt.mirror` are this folder's
    trainer_address = _Entry(".trainer.json")
    trainer_failure = _Entry("logs/trainer.failure")  # what brought the trainer down, for the orchestrator to show
    checkpoints = _Entry("checkpoints")
    weights = _Entry("weights")
    starting_model = _Entry("starting_model")  # the run's own copy of a model that was made from an adapter
    spare_export = _Entry(f"weights/{SPARE_EXPORT}")  # one that the servers have left, to write the next one over
    patches = _Entry("weights/patches")  # on their way over the network, with the whole export that they follow
    sampler_weights = _Entry("weights/sampler")  # exports for rollouts, where the run's result is other weights
    best = _Entry("weights/best")  # a link to the newest folder in `best_so_far`
    best_so_far = _Entry("weights/best_so_far")
    evaluations = _Entry("evaluations")
    inputs = _Entry("inputs")  # the data and the functions that `tandem.train` was given
    states = _Entry("states")  # what a loop of the user's own writes with `save_state`
    models = _Entry("models")  # and with `save_model`
    image_features = _Entry("image_features")  # a cache of what the vision tower has computed
    rollouts = _Entry("rollouts")
    train_images = _Entry("images/train")
    eval_images = _Entry("images/eval")
    report = _Entry("report.html")
    tensorboard = _Entry("tensorboard")
    sweep = _Entry("sweep.json")  # only in a sweep's folder, which holds run folders and is none itself

    @classmethod
    def around(cls, checkpoint: Path) -> "RunFolder":
        """The one that this checkpoint lies in."""
        return cls(checkpoint.absolute().parent.parent)

    @property
    def is_sweep(self) -> bool:
        return self.sweep.is_file()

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


def role_adapter(weights: Path, role: str) -> Path:
    """Where exported weights have this role's own adapter. The main one, of the role "", is the folder itself."""
    return weights / ROLES / role if role else weights


def roles_in(weights: Path) -> list[str]:
    """Those that have an adapter of their own in these exported weights."""
    return sorted(path.name for path in weights.glob(f"{ROLES}/*") if path.is_dir())


def origin_note(data: Path) -> Path:
    """Beside data in `inputs`: a file that names the folder which the rows' relative paths start from."""
    return Path(f"{data}.origin")


def is_kept(weights: Path) -> bool:
    """Whether these weights are the user's to keep, and not just on their way to the servers."""
    return (weights / KEEP_MARK).exists()
