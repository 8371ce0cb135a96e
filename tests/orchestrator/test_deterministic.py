"""The same bits, whatever the timing. scripts/chaos.py shows the same across kills of real processes."""

import asyncio
import random
import signal

import pytest
from aiohttp import web

from inference.stock_vllm import check_vllm_can_start, serve_environment
from shared.errors import InputError, Stopped, TandemError
from tandem.audit import audit
from tests.orchestrator.test_failures import edit_choices
from tests.support.project import ImageProject, Project
from tests.support.threads import ServerThread, orchestrate_here, trainer_thread, urls_flag

FLAGS = "--deterministic --max-steps 6 --buffer.max-staleness 2 --trainer.optim.lr 0.01"
UNSTEADY_REWARD = """
import os, random, time
from pathlib import Path
steady = many_a
def many_a({0}):
    if Path(__file__).with_name("unsteady").exists():
        time.sleep(random.random() / 50)
        if not (mark := Path(__file__).with_name("has died")).exists():
            mark.touch()
            os._exit(1)
    return steady({0})
"""
GAME = """
import os
from pathlib import Path
class Game:
    def reset(self, prompt):
        return prompt
    def step(self, reply):
        here = Path(__file__)
        if here.with_name("unsteady").exists() and not (mark := here.with_name("game has died")).exists():
            mark.touch()
            os._exit(1)
        return "b", len(reply)
"""


def run(project, flags, hooks=(None,), beside=None):
    servers = [ServerThread(project.config(flags), hook).start() for hook in hooks]
    try:
        config = project.config(f"{flags} {urls_flag(*servers)}")
        with trainer_thread(config):
            orchestrate_here(config, beside)
    finally:
        for server in servers:
            server.stop()


def unsteady(seed):
    async def hook(request, body, handler):
        if request.path in ("/v1/completions", "/v1/trajectories"):
            await asyncio.sleep(rng.random() / 10)
            if rng.random() < 0.1:
                return web.Response(status=rng.choice([429, 500]))
            if not spoilt and body.get("user") == "rollout":
                spoilt.append(body)
                return await edit_choices(lambda _, choices: choices[0].update(logprobs=None))(request, body, handler)
        return await handler(request)

    rng, spoilt = random.Random(seed), []
    return hook


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("text", "--buffer.reward-band [0.02,1] --inference.sync-interval 2 --eval.interval 3"),
        ("text", "--model.lora.rank 2 --inference.colocate"),
        ("game", "--env.0.environment {folder}/game.py:Game --env.0.max-turns 2 --groups-per-step 2"),
        ("images", ""),
        pytest.param("text", "--inference.weight-transport network", marks=[pytest.mark.slow, pytest.mark.exhaustive]),
    ],
)
def test_timing_faults_and_a_resume_change_no_bit(tmp_path, model_of, pipeline_of, kind, flags):
    project = ImageProject(tmp_path, pipeline_of("sd")) if kind == "images" else Project(tmp_path, model_of("llama"))
    rewards = (tmp_path / "rewards.py").read_text()
    project.set_reward(rewards + UNSTEADY_REWARD.format("image" if kind == "images" else "completion"))
    (tmp_path / "game.py").write_text(GAME)
    flags = f"{FLAGS} {flags.format(folder=tmp_path)}"
    run(project, flags)
    unbroken = project.outcome()
    assert max(line["staleness/max"] for line in project.steps()) == 2
    assert not any(line["update_skipped"] for line in project.steps())

    async def stop_after_step_3(teardown):
        while len(project.steps()) < 3:
            await asyncio.sleep(0.005)
        teardown.fail(Stopped(signal.SIGTERM))

    project.run.root.rename(tmp_path / "unbroken")
    (tmp_path / "unsteady").touch()
    with pytest.raises(Stopped):
        run(project, flags, [unsteady(1), unsteady(2)], stop_after_step_3)
    assert project.checkpoints()[-1] < 6
    run(project, f"{flags} --ckpt.resume-step latest --inference.max-inflight 4", [unsteady(3)])
    assert project.outcome() == unbroken and not audit(project.run.root).breaches
    assert (tmp_path / "has died").exists()


@pytest.mark.parametrize("flags", ["--buffer.order freshest", "--buffer.pools.easy 0.2", "--trainer.compile true"])
def test_what_timing_decides_is_refused_by_name(project, flags):
    with pytest.raises(InputError, match=f"deterministic: {'.'.join(flags[2:].split()[0].split('.')[:2])}"):
        project.config(f"--deterministic {flags}")


def test_a_server_must_be_batch_invariant(project, train):
    with pytest.raises(InputError, match=r"depend on what else is in its batch.*VLLM_BATCH_INVARIANT=1"):
        train("--deterministic")
    with pytest.raises(InputError, match="only on a GPU"):
        check_vllm_can_start(project.config("--deterministic"), None)
    assert serve_environment(project.config("--deterministic"), has_gpu=True)["VLLM_BATCH_INVARIANT"] == "1"


@pytest.mark.slow
def test_a_time_limit_never_decides_a_reward(project):
    project.set_reward("import time\ndef many_a(answer): return time.sleep(9 * (answer % 2)) or 1")
    with pytest.raises(TandemError, match=r"may not leave out.*took more than 0.2 s"):
        run(project, f"{FLAGS} --eval.env [] --env.0.reward-timeout 0.2")
