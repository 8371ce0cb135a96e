"""The buffer that a run starts with: a new one, or a checkpoint's without what no longer fits the config."""

from collections import Counter

import tomli

from orchestrator.buffer import dataset as buffer_dataset
from orchestrator.buffer.buffer import Buffer, BufferState
from orchestrator.buffer.sampler import ProblemSampler
from orchestrator.checkpoint.manifest import Manifest, Origin
from orchestrator.checkpoint.rollout_settings import changed_settings
from orchestrator.envs.environment import Environment
from shared.config import Config
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log


def starting_buffer(
    config: Config, checkpoint: Manifest | None, origin: Origin, envs: dict[str, Environment]
) -> Buffer:
    def new_samplers() -> dict[str, ProblemSampler]:
        return {name: env.problems.new_sampler(name, config.seed) for name, env in envs.items()}

    if checkpoint is None:
        return Buffer(config, BufferState(new_samplers()))
    saved = buffer_dataset.load(RunFolder(config.output_dir).checkpoint_at(checkpoint.step) / "buffer")
    if config.buffer.from_scratch:
        log.info("Starting a new buffer, as buffer.from_scratch says: the data begins again at its first epoch")
        return Buffer(config, saved.start_over(new_samplers()))
    buffer, changes, reasons = Buffer(config, saved), _changes(config, checkpoint, origin), Counter[str]()
    for group in [group for group in saved.pending.values() if group.rollouts]:
        faults = (rollout.payload.why_untrainable(config) for rollout in group.rollouts)
        if reason := changes[group.draw.env] or next(filter(None, faults), None):
            buffer.draw_again(group, reason)
            reasons[reason] += 1
    for reason, count in reasons.items():
        log.warning(f"{count} buffered groups will be generated again. For each, {reason}")
    return buffer


def _changes(config: Config, checkpoint: Manifest, origin: Origin) -> dict[str, str | None]:
    """For each environment, why its finished groups are out of date."""
    saved, last_config = checkpoint.config, RunFolder(config.output_dir).config
    if saved is None and last_config.exists():  # format 1 has no more than that of the last start
        saved = tomli.loads(last_config.read_text(encoding="utf-8"))
    settings = changed_settings(saved, config.without_secrets()) if saved else {}
    changes = {}
    for env, hashes in origin.code.items():
        names = dict.fromkeys(settings.get(env, []))
        names |= {
            name: None for name, old in checkpoint.origin.code.get(env, {}).items() if hashes.get(name, old) != old
        }
        names |= {"sampling.temperature": None} if checkpoint.origin.temperature != origin.temperature else {}
        changes[env] = f"{', '.join(names)} changed after it was made" if names else None
    return changes
