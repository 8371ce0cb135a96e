"""Putting a run together. A fresh start and a resume take the same path."""

import asyncio
from functools import partial

from rich.console import Console

from orchestrator.checkpoint import history
from orchestrator.checkpoint.best import BestWeights
from orchestrator.checkpoint.branch import check_has_data_left, copy_history
from orchestrator.checkpoint.checkpointer import Checkpointer
from orchestrator.checkpoint.config_changes import log_changed_settings, write_config
from orchestrator.checkpoint.manifest import Origin, check_same_origin
from orchestrator.checkpoint.resume import Start, choose_start, starting_buffer, starting_metrics
from orchestrator.checkpoint.task_hashes import TaskHashes
from orchestrator.clients import connect, connect_simulated, connect_supervised
from orchestrator.envs.environment import Environment, open_environments
from orchestrator.envs.teacher import Teacher
from orchestrator.loop import Loop
from orchestrator.monitor import throughput
from orchestrator.monitor.diagnosis import LiveDiagnosis
from orchestrator.monitor.metrics_file import is_step, setup_key
from orchestrator.monitor.recoveries import RecoveryLog
from orchestrator.monitor.run_log import RunLog
from orchestrator.monitor.terminal import TerminalView
from orchestrator.monitor.trackers import start_trackers
from orchestrator.scheduling.evaluation import Evaluator
from orchestrator.scheduling.held_out_loss import HeldOutLoss
from orchestrator.scheduling.producer import RolloutProducer
from orchestrator.scheduling.recovery import TrainerRecovery
from orchestrator.servers.fleet import Fleet
from orchestrator.servers.supervisor import ServerSupervisor, start_servers
from orchestrator.training import token_advantages
from orchestrator.training.client import Trainer, TrainerClient
from orchestrator.training.weight_sync import WeightSync
from orchestrator.workers.pool import WorkerPools
from shared.config import Config
from shared.runtime.layout import RunFolder
from shared.runtime.logs import RECOVERY, log
from shared.runtime.restarts import num_restarts_left
from shared.runtime.teardown import Teardown


async def orchestrate(
    config: Config, run: RunFolder, teardown: Teardown, servers: ServerSupervisor | None = None
) -> None:
    """Call inside `history.claim` and `teardown`. Nothing in the folder moves until the checkpoint has loaded.

    The data is checked while the models load. `servers` is from `start_servers`, if the caller has been quicker.
    """
    servers = servers or await start_servers(config, teardown)
    recoveries = RecoveryLog(run.recoveries, teardown)
    start = choose_start(config, run)
    workers = WorkerPools(run.log("rewards"), teardown, is_deterministic=config.deterministic)
    teacher = await Teacher.open(config, teardown)
    envs, eval_envs = await open_environments(config, config.env, workers, teacher)
    origin = Origin.of(config, {name: env.problems.fingerprint for name, env in envs.items()})
    task_hashes = TaskHashes.of(config, envs, eval_envs)
    if start:
        check_same_origin(start.manifest.origin, origin, new_buffer=config.buffer.from_scratch)
        verb, mark = ("Branching", None) if start.is_branch else ("Resuming", RECOVERY)
        log.info(f"{verb} from {start.path}", extra=mark)
        log_changed_settings(config, start)
    buffer = starting_buffer(config, start, origin, envs)
    if start and start.is_branch:
        check_has_data_left(buffer)

    identity = history.next_identity(run)
    async with asyncio.TaskGroup() as tasks:
        if teacher:
            tasks.create_task(teacher.start())
        trainer, weight_sync = await _connect(config, teardown, identity, start, envs, servers)
    fleet = weight_sync.fleet

    history.write_identity(run, identity)
    history.rewind(run, buffer.step if start and not start.is_branch else -1, identity.attempt)
    if start and start.is_branch:
        await asyncio.to_thread(copy_history, start.path, buffer.step, run)
    recoveries.begin(lambda: buffer.step)
    write_config(config, run, identity.attempt)
    lines, evaluations = starting_metrics(config, task_hashes, buffer.step, identity.attempt)
    trackers = start_trackers(config, identity.run, buffer.step + bool(start), teardown)

    run_log = RunLog(config, buffer, teardown, eval_envs, task_hashes)
    teardown.push("writing the last metrics", run_log.flush)
    problems = {name: env.problems.rows for name, env in envs.items()}
    checkpoints = Checkpointer(config, identity, origin, problems, buffer, trainer, run_log, teardown)
    if start and start.is_branch:  # with a checkpoint of its own, it no longer needs its parent
        await checkpoints.begin()
        await checkpoints.finish()

    recovery: TrainerRecovery | None = None

    async def save_last_checkpoint() -> None:
        await checkpoints.finish()
        if teardown.failure and not (recovery and recovery.is_under_way):
            await checkpoints.save_at_stop()

    teardown.push("saving the last checkpoint", save_last_checkpoint)
    if config.trainer.simulate:
        _summarise_at_the_end(run_log, fleet, teardown)
    loop = Loop(
        config,
        buffer,
        RolloutProducer(config, buffer, fleet, envs),
        token_advantages.as_configured(config),
        trainer,
        weight_sync,
        HeldOutLoss(trainer.connection, eval_envs)
        if config.supervised and isinstance(trainer, TrainerClient)
        else Evaluator(config, fleet, eval_envs, run_log.write_eval_rollouts),
        run_log,
        checkpoints,
        {line["step"] for line in evaluations},
    )
    view = TerminalView(loop, lines, Console())
    view.show(teardown)
    run_log.listeners += [view.on_metrics, *(tracker.on_metrics for tracker in trackers)]
    if isinstance(trainer, TrainerClient):
        trainer.connection.save_failing_trainer = checkpoints.save_at_stop
        run_log.listeners.append(LiveDiagnosis(lines).on_metrics)
        if metric := config.ckpt.keep_best:
            save = partial(trainer.save_model, is_final=False)
            loop.best = BestWeights(config, save, task_hashes.evaluation[setup_key(metric)], evaluations)
        recovery = TrainerRecovery(loop, trainer, checkpoints, num_restarts_left(config))
    await (loop.run(recovery.supervise) if recovery else loop.run())


async def _connect(
    config: Config,
    teardown: Teardown,
    identity: history.Identity,
    start: Start | None,
    envs: dict[str, Environment],
    servers: ServerSupervisor,
) -> tuple[Trainer, WeightSync]:
    if config.trainer.simulate:
        return await connect_simulated(config, teardown, identity, start.manifest.step if start else 0, servers)
    state = start.path / "trainer" if start else None
    if config.supervised:
        return await connect_supervised(config, teardown, identity, state)
    env = next(iter(envs.values()))
    return await connect(config, teardown, identity, env.runner.probe(env.problems[0], config), state, servers)


def _summarise_at_the_end(run_log: RunLog, fleet: Fleet, teardown: Teardown) -> None:
    steps: list[dict[str, float]] = []

    async def summarise() -> None:
        if steps:
            log.info(throughput.describe(steps, fleet.servers))

    run_log.listeners.append(lambda step, metrics: steps.append(metrics) if is_step(metrics) else None)
    teardown.push("summing up", summarise)
