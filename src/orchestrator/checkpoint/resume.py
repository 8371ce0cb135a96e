"""Where a run starts, and what it takes over from there: all that still fits the config."""

from collections import Counter
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from orchestrator.algorithms.base import Algorithm
from orchestrator.buffer.buffer import Buffer, BufferState
from orchestrator.buffer.sampler import ProblemSampler
from orchestrator.checkpoint import buffer_dataset
from orchestrator.checkpoint.branch import read_parent
from orchestrator.checkpoint.history import choose_checkpoint, supersede_best, supersede_evaluation
from orchestrator.checkpoint.manifest import Manifest, Origin, model_changes
from orchestrator.checkpoint.rollout_settings import changed_settings
from orchestrator.checkpoint.task_hashes import TaskHashes
from orchestrator.data.problems import Problems
from orchestrator.monitor.best_score import read_record
from orchestrator.monitor.metrics_file import is_evaluation, read_metrics, setup_key
from orchestrator.monitor.trends import Lines
from shared.config import Config
from shared.config.base_model import check_trained_on, identify, recorded_base
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log


@dataclass(frozen=True)
class Start:
    """The checkpoint that a run goes on from."""

    path: Path
    manifest: Manifest
    is_branch: bool  # then it is another run's


def choose_start(config: Config, run: RunFolder) -> Start | None:
    """None means step 0, with the model as published. A branch that has checkpoints of its own resumes from those."""
    if own := choose_checkpoint(run, config.ckpt.resume_step):
        return _with_its_base_found(config, Start(run.checkpoint_at(own.step), own, is_branch=False))
    if path := config.ckpt.start_from:
        return _with_its_base_found(config, Start(path, read_parent(config, path), is_branch=True))
    if config.ckpt.resume_step is not None:
        log.info("No checkpoint was ever committed here, so the run starts from step 0")
    return None


def _with_its_base_found(config: Config, start: Start) -> Start:
    """The same weights may go by another name now. Other weights under the same name are refused."""
    origin, name, state = start.manifest.origin, config.model.name, start.path / "trainer"
    if not any(key == "name" for key, *_ in model_changes(origin, Origin.of(config, {}))):
        check_trained_on(name, state)
    elif (saved := recorded_base(state)) and saved == identify(name):
        origin.model["name"] = name
    return start


def starting_buffer(config: Config, start: Start | None, origin: Origin, algorithm: Algorithm) -> Buffer:
    def new_samplers() -> dict[str, ProblemSampler]:
        return {name: new_sampler(name, env.problems, config.seed) for name, env in algorithm.envs.items()}

    if start is None:
        return Buffer(config, BufferState(new_samplers()))
    saved = buffer_dataset.load(start.path / "buffer")
    if config.buffer.from_scratch:
        log.info("Starting a new buffer, as buffer.from_scratch says: the data begins again at its first epoch")
        return Buffer(config, saved.start_over(new_samplers()))
    buffer, changes, reasons = Buffer(config, saved), _changes(config, start, origin), Counter[str]()
    for group in [group for group in saved.pending.values() if group.rollouts]:
        faults = map(algorithm.why_untrainable, group.scored)
        if reason := changes[group.draw.env] or next(filter(None, faults), None):
            buffer.draw_again(group, reason)
            reasons[reason] += 1
    for reason, count in reasons.items():
        log.warning(f"{count} buffered groups will be generated again. For each, {reason}")
    return buffer


def new_sampler(env: str, problems: Problems, seed: int) -> ProblemSampler:
    sampler = ProblemSampler.new(len(problems), env, seed)
    if statistics := problems.statistics:
        sampler.num_groups, sampler.mean_reward = (column.to_numpy().copy() for column in statistics.columns)
    return sampler


def starting_metrics(config: Config, task_hashes: TaskHashes, step: int, attempt: int) -> tuple[Lines, Lines]:
    """All lines so far, and the evaluations since those last changed.

    After a change, this step's evaluation and the best weights are set aside.
    """
    run, metric = RunFolder(config.output_dir), config.ckpt.keep_best
    lines = read_metrics(run.metrics)
    earlier = list(filter(is_evaluation, lines))
    comparable = list(takewhile(lambda line: task_hashes.is_current(line, if_unknown=not metric), reversed(earlier)))
    if earlier and not comparable:
        log.info(f"The earlier evaluations may not compare with this config's, so step {step} is evaluated first")
        supersede_evaluation(run, step, attempt)
        lines = read_metrics(run.metrics)
    best = read_record(run)
    if metric and best and (best.metric, best.setup) != (metric, task_hashes.evaluation[setup_key(metric)]):
        moved = supersede_best(run, attempt)
        log.warning(f"The best model so far was scored in another way, so the search begins anew. It is now {moved}")
    return lines, comparable


def _changes(config: Config, start: Start, origin: Origin) -> dict[str, str | None]:
    """For each environment, why its finished groups are out of date."""
    checkpoint = start.manifest
    settings = changed_settings(checkpoint.config, config.without_secrets()) if checkpoint.config else {}
    changes = {}
    for env, hashes in origin.code.items():
        names = dict.fromkeys(settings.get(env, []))
        names |= {
            name: None for name, old in checkpoint.origin.code.get(env, {}).items() if hashes.get(name, old) != old
        }
        names |= {"sampling.temperature": None} if checkpoint.origin.temperature != origin.temperature else {}
        changes[env] = f"{', '.join(names)} changed after it was made" if names else None
    return changes
