"""Putting a run together. A fresh start and a resume take the same path."""

import asyncio

from orchestrator import history, saved_buffer
from orchestrator.agreement import Agreement
from orchestrator.buffer import Buffer, Contents
from orchestrator.checkpoints import Checkpointer
from orchestrator.data import read_problems
from orchestrator.environment import Environment
from orchestrator.evaluation import Evaluator
from orchestrator.fleet import Fleet
from orchestrator.journal import Journal
from orchestrator.loop import Loop
from orchestrator.manifest import Manifest, Origin, check_same_origin
from orchestrator.own_servers import OwnServers
from orchestrator.prompts import Tokenizer
from orchestrator.rewards import Reward
from orchestrator.stream import Stream
from orchestrator.trainer_client import TrainerClient
from orchestrator.turns import SeparateDevices, SharedDevice
from orchestrator.weights import WeightSync
from shared.architecture import load_architecture
from shared.cli import to_toml
from shared.config import Config, EnvConfig
from shared.files import write_text
from shared.layout import RunFolder
from shared.logs import log
from shared.placement import place, visible_gpus
from shared.teardown import Teardown


async def orchestrate(config: Config, run: RunFolder, teardown: Teardown) -> None:
    """Call inside `history.claim` and `teardown`. Nothing in the folder moves until the checkpoint has loaded."""
    checkpoint = history.choose_checkpoint(run, config.ckpt.resume_step)
    envs, eval_envs = await _open_environments(config, run, teardown)
    origin = Origin.of(config, {name: env.problems.fingerprint for name, env in envs.items()})
    if checkpoint:
        check_same_origin(checkpoint.origin, origin, new_buffer=config.buffer.from_scratch)
    buffer = _starting_buffer(config, run, checkpoint, envs)

    trainer, fleet, turns = await _connect(config, run, checkpoint, teardown)

    identity = history.read_identity(run)
    identity.attempt += 1
    history.write_identity(run, identity)
    history.rewind(run, checkpoint, identity.attempt)
    write_text(run.config, to_toml(_without_resume(config)))
    evaluated = max((line["step"] for line in history.read_metrics(run.metrics) if "time/eval" in line), default=None)

    journal = Journal(run, teardown)
    teardown.push("writing the last metrics", journal.flush)
    problems = {name: env.problems.rows for name, env in envs.items()}
    checkpoints = Checkpointer(config, identity, origin, problems, buffer, trainer, journal, teardown)

    async def save_last_checkpoint() -> None:
        await checkpoints.finish()
        if teardown.was_signalled:
            await checkpoints.begin()
            await checkpoints.finish()
            is_unmoved = config.buffer.from_scratch and checkpoint and checkpoint.step == buffer.step
            log.info(f"Continue this run with {'the same command' if is_unmoved else '--ckpt.resume-step latest'}")

    teardown.push("saving the last checkpoint", save_last_checkpoint)
    agreement = Agreement(config, trainer, fleet, turns, next(iter(envs.values())).prompt(0)[1])
    weights = WeightSync(config, trainer, fleet, turns, agreement, f"{identity.run}-{identity.attempt}")
    stream, evaluator = Stream(config, buffer, fleet, envs), Evaluator(config, fleet, eval_envs)
    await Loop(config, buffer, stream, trainer, turns, weights, evaluator, journal, checkpoints, evaluated).run()


async def _connect(
    config: Config, run: RunFolder, checkpoint: Manifest | None, teardown: Teardown
) -> tuple[TrainerClient, Fleet, SeparateDevices]:
    placement = place(config, visible_gpus())
    own_servers, trainer = OwnServers(config, placement, teardown), TrainerClient(config, teardown)
    if not placement.is_colocated:
        await own_servers.start()
    await trainer.connect()
    if checkpoint:
        log.info(f"Resuming from {run.checkpoint_at(checkpoint.step)}")
        await trainer.load_state(run.checkpoint_at(checkpoint.step) / "trainer")
    if placement.is_colocated:  # vLLM sizes its KV cache by the memory that it finds free
        await trainer.place(model=False, optimizer=False)
        await own_servers.start()
    fleet = Fleet(config.inference.urls or own_servers.urls, config, teardown)
    log.info(f"Waiting for {', '.join(server.url for server in fleet.servers)}")
    await fleet.start(wait_for_all=not config.inference.urls)
    own_servers.are_all_needed = False
    layout = SharedDevice if placement.is_colocated else SeparateDevices
    return trainer, fleet, layout(trainer, fleet, config.sampling.temperature)


async def _open_environments(config: Config, run: RunFolder, teardown: Teardown) -> list[dict[str, Environment]]:
    """Those for training and those for evaluation, with every row checked. Threads keep Ctrl-C prompt."""
    await asyncio.to_thread(load_architecture, config.model)
    tokenizer = await asyncio.to_thread(Tokenizer, config.model)
    rewards: dict[tuple[str, float], Reward] = {}

    async def open_one(env: EnvConfig) -> Environment:
        problems = await asyncio.to_thread(read_problems, env)
        if (key := (env.reward, env.reward_timeout)) not in rewards:
            rewards[key] = Reward(*key, run.log("rewards"), teardown)
            await rewards[key].start()
        environment = Environment(env, problems, rewards[key], tokenizer, config.model.seq_len)
        await asyncio.to_thread(environment.check)
        return environment

    return [{env.name: await open_one(env) for env in envs} for envs in (config.env, config.eval.env)]


def _starting_buffer(
    config: Config, run: RunFolder, checkpoint: Manifest | None, envs: dict[str, Environment]
) -> Buffer:
    decks = {name: env.problems.new_deck(name, config.seed) for name, env in envs.items()}
    if checkpoint is None:
        return Buffer(config, Contents(decks))
    saved = saved_buffer.load(run.checkpoint_at(checkpoint.step) / "buffer")
    if config.buffer.from_scratch:
        log.info("Starting a new buffer, as buffer.from_scratch says: the data begins again at its first epoch")
        return Buffer(config, saved.start_over(decks))
    buffer = Buffer(config, saved)
    for group in [group for group in saved.pending.values() if group.rollouts]:
        if checkpoint.origin.temperature != config.sampling.temperature:
            buffer.draw_again(group, "it was sampled at another temperature")
        elif max(len(each.prompt_ids) + len(each.completion_ids) for each in group.rollouts) > config.model.seq_len:
            buffer.draw_again(group, "it is longer than model.seq_len")
    return buffer


def _without_resume(config: Config) -> Config:
    """These two keys describe one start. Read back from the run folder, they would rewind the run again."""
    config = config.model_copy(deep=True)
    config.ckpt.resume_step, config.buffer.from_scratch = None, False
    return config
