"""Putting a run together. A fresh start and a resume take the same path."""

import asyncio

from orchestrator import history, saved_buffer
from orchestrator.buffer import Buffer, Contents
from orchestrator.checkpoints import Checkpointer
from orchestrator.data import read_problems
from orchestrator.environment import Environment
from orchestrator.evaluation import Evaluator
from orchestrator.fleet import Fleet
from orchestrator.journal import Journal
from orchestrator.loop import Loop
from orchestrator.manifest import Manifest, Origin, check_same_origin
from orchestrator.own_servers import start_servers
from orchestrator.prompts import Tokenizer
from orchestrator.rewards import Reward
from orchestrator.server import Server
from orchestrator.stream import Stream
from orchestrator.trainer_client import TrainerClient
from orchestrator.weights import WeightSync
from shared.architecture import load_architecture
from shared.cli import to_toml
from shared.config import Config, EnvConfig
from shared.files import write_text
from shared.layout import RunFolder
from shared.logs import log
from shared.teardown import Teardown


async def orchestrate(config: Config, run: RunFolder, teardown: Teardown) -> None:
    """Call inside `history.claim` and `teardown`. Nothing in the folder moves until every check has passed."""
    checkpoint = history.choose_checkpoint(run, config.ckpt.resume_step)
    envs, eval_envs = await _open_environments(config, run, teardown)
    origin = Origin.of(config, {name: env.problems.fingerprint for name, env in envs.items()})
    if checkpoint:
        check_same_origin(checkpoint.origin, origin, new_buffer=config.buffer.from_scratch)
    buffer = Buffer(config, _starting_contents(config, run, checkpoint, envs))

    urls = config.inference.urls or await start_servers(config, run, teardown)
    trainer = TrainerClient(config, teardown)
    await trainer.connect()
    if checkpoint:
        log.info(f"Resuming from {run.checkpoint_at(checkpoint.step)}")
        await trainer.load_state(run.checkpoint_at(checkpoint.step) / "trainer")
    fleet = Fleet([Server(url, config) for url in urls], config, teardown)
    log.info(f"Waiting for {', '.join(urls)}")
    await fleet.start()

    identity = history.read_identity(run)
    identity.attempt += 1
    history.write_identity(run, identity)
    history.rewind(run, checkpoint, identity.attempt)
    write_text(run.config, to_toml(config))
    evaluated = [line["step"] for line in history.read_metrics(run.metrics) if "time/eval" in line]

    journal = Journal(run, teardown)
    teardown.push("writing the last metrics", journal.flush)
    problems = {name: env.problems.rows for name, env in envs.items()}
    checkpoints = Checkpointer(config, identity, origin, problems, buffer, trainer, journal, teardown)

    async def save_last_checkpoint() -> None:
        await checkpoints.finish()
        if teardown.was_signalled:
            await checkpoints.begin()
            await checkpoints.finish()
            log.info("Continue this run with --ckpt.resume-step latest")

    teardown.push("saving the last checkpoint", save_last_checkpoint)
    weights = WeightSync(trainer, fleet, run, f"{identity.run}-{identity.attempt}", not config.inference.urls)
    stream, evaluator = Stream(config, buffer, fleet, envs), Evaluator(config, fleet, eval_envs)
    await Loop(
        config, buffer, stream, trainer, weights, evaluator, journal, checkpoints, max(evaluated, default=None)
    ).run()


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


def _starting_contents(
    config: Config, run: RunFolder, checkpoint: Manifest | None, envs: dict[str, Environment]
) -> Contents:
    decks = {name: env.problems.new_deck(name, config.seed) for name, env in envs.items()}
    if checkpoint is None:
        return Contents(decks)
    saved = saved_buffer.load(run.checkpoint_at(checkpoint.step) / "buffer")
    return saved.start_over(decks) if config.buffer.from_scratch else saved
