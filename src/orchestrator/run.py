"""Putting a run together. A fresh start and a resume take the same path."""

from rich.console import Console

from orchestrator.buffer import dataset as buffer_dataset
from orchestrator.buffer.buffer import Buffer, BufferState
from orchestrator.buffer.sampler import ProblemSampler
from orchestrator.checkpoint import history
from orchestrator.checkpoint.checkpointer import Checkpointer
from orchestrator.checkpoint.manifest import Manifest, Origin, check_same_origin
from orchestrator.clients import connect, connect_simulated
from orchestrator.envs.environment import Environment, open_environments
from orchestrator.loop import Loop
from orchestrator.monitor import throughput
from orchestrator.monitor.metrics_file import is_evaluation, is_step, read_metrics
from orchestrator.monitor.run_log import RunLog
from orchestrator.monitor.terminal import TerminalView
from orchestrator.monitor.trackers import start_trackers
from orchestrator.rollouts.evaluation import Evaluator
from orchestrator.rollouts.producer import RolloutProducer
from orchestrator.servers.fleet import Fleet
from orchestrator.training import token_advantages
from orchestrator.training.client import Trainer
from orchestrator.training.weight_sync import WeightSync
from orchestrator.workers.pool import WorkerPools
from shared.config import Config
from shared.config.cli import to_toml
from shared.runtime.files import write_text
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log
from shared.runtime.teardown import Teardown


async def orchestrate(config: Config, run: RunFolder, teardown: Teardown) -> None:
    """Call inside `history.claim` and `teardown`. Nothing in the folder moves until the checkpoint has loaded."""
    checkpoint = history.choose_checkpoint(run, config.ckpt.resume_step)
    workers = WorkerPools(run.log("rewards"), teardown)
    envs, eval_envs = await open_environments(config, config.env, workers)
    origin = Origin.of(config, {name: env.problems.fingerprint for name, env in envs.items()})
    if checkpoint:
        check_same_origin(checkpoint.origin, origin, new_buffer=config.buffer.from_scratch)
        log.info(f"Resuming from {run.checkpoint_at(checkpoint.step)}")
    buffer = _starting_buffer(config, run, checkpoint, envs)

    identity = history.next_identity(run)
    trainer, weight_sync = await _connect(config, teardown, identity, checkpoint, next(iter(envs.values())))
    fleet = weight_sync.fleet

    history.write_identity(run, identity)
    history.rewind(run, checkpoint, identity.attempt)
    write_text(run.config, to_toml(config.resuming(None)))  # read back, the resume keys would rewind the run again
    lines = read_metrics(run.metrics)
    evaluated = max((line["step"] for line in lines if is_evaluation(line)), default=None)
    trackers = start_trackers(config, identity.run, buffer.step + bool(checkpoint), teardown)

    run_log = RunLog(config, buffer, teardown)
    teardown.push("writing the last metrics", run_log.flush)
    problems = {name: env.problems.rows for name, env in envs.items()}
    checkpoints = Checkpointer(config, identity, origin, problems, buffer, trainer, run_log, teardown)

    async def save_last_checkpoint() -> None:
        await checkpoints.finish()
        if teardown.was_signalled:
            await checkpoints.begin()
            await checkpoints.finish()

    teardown.push("saving the last checkpoint", save_last_checkpoint)
    if config.trainer.simulate:
        _summarise_at_the_end(run_log, fleet, teardown)
    loop = Loop(
        config,
        buffer,
        RolloutProducer(config, buffer, fleet, envs),
        token_advantages.from_rewards,
        trainer,
        weight_sync,
        Evaluator(config, fleet, eval_envs, run_log.write_eval_rollouts),
        run_log,
        checkpoints.begin,
        evaluated,
    )
    view = TerminalView(loop, lines, Console())
    view.show(teardown)
    run_log.listeners += [view.on_metrics, *(tracker.on_metrics for tracker in trackers)]
    await loop.run()
    await trainer.keep_weights(is_final=True)


async def _connect(
    config: Config, teardown: Teardown, identity: history.Identity, checkpoint: Manifest | None, env: Environment
) -> tuple[Trainer, WeightSync]:
    if config.trainer.simulate:
        return await connect_simulated(config, teardown, identity, checkpoint.step if checkpoint else 0)
    state = RunFolder(config.output_dir).checkpoint_at(checkpoint.step) / "trainer" if checkpoint else None
    return await connect(config, teardown, identity, env.runner.probe(env.problems[0], config), state)


def _summarise_at_the_end(run_log: RunLog, fleet: Fleet, teardown: Teardown) -> None:
    steps: list[dict[str, float]] = []

    async def summarise() -> None:
        if steps:
            log.info(throughput.describe(steps, fleet.servers))

    run_log.listeners.append(lambda step, metrics: steps.append(metrics) if is_step(metrics) else None)
    teardown.push("summing up", summarise)


def _starting_buffer(
    config: Config, run: RunFolder, checkpoint: Manifest | None, envs: dict[str, Environment]
) -> Buffer:
    def new_samplers() -> dict[str, ProblemSampler]:
        return {name: env.problems.new_sampler(name, config.seed) for name, env in envs.items()}

    if checkpoint is None:
        return Buffer(config, BufferState(new_samplers()))
    saved = buffer_dataset.load(run.checkpoint_at(checkpoint.step) / "buffer")
    if config.buffer.from_scratch:
        log.info("Starting a new buffer, as buffer.from_scratch says: the data begins again at its first epoch")
        return Buffer(config, saved.start_over(new_samplers()))
    buffer = Buffer(config, saved)
    for group in [group for group in saved.pending.values() if group.rollouts]:
        if checkpoint.origin.temperature != config.sampling.temperature:
            buffer.draw_again(group, "it was sampled at another temperature")
        elif reason := next(filter(None, (each.payload.why_untrainable(config) for each in group.rollouts)), None):
            buffer.draw_again(group, reason)
    return buffer
