"""Whole runs in which something goes wrong."""

import asyncio
import json
import math
import os
import signal
import time

import pytest
from aiohttp import ClientSession, web

from orchestrator.buffer.sampler import ProblemSampler
from orchestrator.checkpoint import buffer_dataset
from orchestrator.monitor.run_log import RunLog
from orchestrator.scheduling.evaluation import Evaluator
from orchestrator.training.connection import TrainerConnection
from shared.errors import InputError, Stopped, TandemError
from tandem.audit import audit
from tests.support.threads import free_port, orchestrate_here, trainer_thread, urls_flag
from trainer.learner import Learner


def is_paused(server):
    async def ask():
        async with ClientSession() as session, session.get(f"{server.url}/is_paused") as response:
            return (await response.json())["is_paused"]

    return asyncio.run(ask())


def edit_choices(edit):
    async def hook(request, body, handler):
        response = await handler(request)
        if request.path != "/v1/completions":
            return response
        reply = json.loads(response.body)
        edit(body, reply["choices"])
        return web.json_response(reply)

    return hook


@pytest.mark.slow
def test_a_server_that_answers_only_500_stops_the_run(server, train):
    async def broken(request, body, handler):
        return web.Response(status=500, text="engine dead") if "completions" in request.path else await handler(request)

    server.hook, server.sees_checks = broken, True
    with pytest.raises(TandemError, match=r"no server is working.*500: engine dead"):
        train("--inference.outage-timeout 2")


@pytest.mark.slow
def test_a_400_is_never_retried_and_an_aborted_request_is(project, server, train):
    def abort_once(body, choices):
        if len(server.group_requests()) == 1:
            choices[0]["finish_reason"] = "abort"

    async def hook(request, body, handler):
        if body and body.get("n", 1) > 1 and body["prompt"] == server.group_requests()[-1]["prompt"] == refused():
            return web.Response(status=400, text="too long")
        return await edit_choices(abort_once)(request, body, handler)

    def refused():
        return server.group_requests()[2]["prompt"] if len(server.group_requests()) > 2 else None

    server.hook = hook
    train("--inference.max-inflight 4")
    first, again, *rest = server.group_requests()
    assert first == again and [body["prompt"] for body in rest].count(refused()) == 1
    assert [group["reason"][-13:] for group in project.groups("failed")] == ["400: too long"]
    assert {row["finish_reason"] for row in project.rollouts("trained")} <= {"stop", "length"}


@pytest.mark.slow
@pytest.mark.parametrize("last", ["absent", "missing", None, math.nan, -math.inf, -9999, 0.5])
def test_bad_logprobs_are_rejected_and_counted(project, server, train, last):
    def spoil(body, choices):
        logprobs = choices[0]["logprobs"]["token_logprobs"]
        logprobs[-1:] = [] if last == "missing" else [last]
        choices[0]["logprobs"] = None if last == "absent" else {"token_logprobs": logprobs}

    server.hook = edit_choices(spoil)
    train("--max-steps 1")
    [step] = project.steps()
    assert (step["rollouts/failed"], step["rollouts/trained"], step["update_skipped"]) == (4, 12, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("1", "none of the last 30 groups could be trained:\n  30 filtered: its rewards are all equal\n.*tandem check"),
        ("None", "none of the last 30 groups could be trained:\n  30 failed: the reward returned None"),
        ("1 / 0", "failed on every rollout of 30 groups:\n  30 failed: the reward many_a raised ZeroDivisionError"),
    ],
)
def test_a_run_that_can_train_nothing_stops_with_counts(project, server, train, body, cause):
    project.set_reward(f"def many_a(): return {body}")
    with pytest.raises(TandemError, match=cause):
        train("--buffer.filter-equal-rewards --buffer.max-consecutive-drops 30")
    assert len(server.group_requests()) <= 30 + 8


@pytest.mark.slow
@pytest.mark.parametrize("reward", ["(): return float('nan')", "(completions): return [1]"])
def test_a_run_whose_first_groups_all_fail_stops_there(project, server, train, reward):
    project.set_reward(f"def many_a{reward}")
    with pytest.raises(TandemError, match="first 16 groups all failed:\n  16 failed: the reward returned"):
        train("--eval.env [] --max-steps 99")
    assert len(server.group_requests()) <= 16 + 16


@pytest.mark.slow
def test_a_run_goes_on_if_one_of_its_first_groups_can_be_trained(project, train):
    first = int(ProblemSampler.new(40, "letters", 0).order[15])
    project.set_reward(f"def many_a(answer, completion): return len(completion) if answer == {first} else None")
    train("--eval.env [] --max-steps 1 --groups-per-step 1")
    assert len(project.groups("failed")) >= 15 and project.checkpoints() == [1]


@pytest.mark.slow
def test_a_reward_that_loads_its_model_past_the_time_limit_stops_the_run(project, server, train):
    project.set_reward("import functools, time\nload = functools.cache(lambda: time.sleep(9))\ndef many_a(): load()")
    with pytest.raises(InputError, match=r"load that at import.*raise reward_timeout"):
        train("--eval.env [] --env.0.reward-timeout 0.2")
    assert len(server.group_requests()) <= 8 + 2


@pytest.mark.slow
def test_an_episode_has_a_time_limit(project, server, train):
    async def hang_once(request, body, handler):
        await asyncio.sleep(600 if body and body is [*server.group_requests(), None][0] else 0)
        return await handler(request)

    server.hook = hang_once
    train("--inference.group-timeout 2")
    assert [group["reason"] for group in project.groups("failed")] == ["it took over inference.group_timeout = 2 s"]


@pytest.mark.slow
@pytest.mark.parametrize("where", ["resume", "first evaluation"])
def test_the_first_failure_is_reported_and_the_trainer_still_hears_of_it(project, server, train, monkeypatch, where):
    async def first(*args):
        raise RuntimeError("the cause")

    async def second(*args):
        raise OSError("a later failure")

    train("--max-steps 1")
    project.run.metrics.write_text("".join(project.run.metrics.read_text().splitlines(True)[:-1]))
    monkeypatch.setattr(*((TrainerConnection, "load_state") if where == "resume" else (Evaluator, "evaluate")), first)
    original = TrainerConnection._close
    monkeypatch.setattr(TrainerConnection, "_close", lambda self: after(original(self), second()))

    async def after(one, other):
        await one
        await other

    config = project.config(f"{urls_flag(server)} --ckpt.resume-step 1 --eval.interval 1")
    with trainer_thread(config) as trainer, pytest.raises(RuntimeError, match="the cause") as caught:
        orchestrate_here(config)
    assert "while closing the trainer" in caught.value.__notes__[0]
    assert trainer["close"].exit_code == 1 and "the cause" in trainer["close"].reason
    assert not is_paused(server)


@pytest.mark.slow
def test_a_failure_lets_the_pending_checkpoint_finish_whatever_the_logger_does(project, train, monkeypatch):
    original_save, original_step, original_flush = buffer_dataset.save, RunLog.write_step, RunLog.flush
    failed = []

    def write_step(self, step, *args):
        if step == 3:
            failed.append(True)
            raise RuntimeError("the cause")
        original_step(self, step, *args)

    async def flush(self):
        if failed:
            raise OSError("the logger will not close")
        await original_flush(self)

    monkeypatch.setattr(buffer_dataset, "save", lambda *args: (time.sleep(1), original_save(*args)))
    monkeypatch.setattr(RunLog, "write_step", write_step)
    monkeypatch.setattr(RunLog, "flush", flush)
    with pytest.raises(RuntimeError, match="the cause") as caught:
        train()
    assert "the logger will not close" in caught.value.__notes__[0]
    assert project.checkpoints() == [2, 3]


@pytest.mark.slow
def test_a_stop_in_the_middle_of_a_reload_leaves_the_server_running(project, server, train):
    async def slow_reload(request, body, handler):
        await asyncio.sleep(1 if request.path == "/collective_rpc" and project.run.rollouts_at(1).exists() else 0)
        return await handler(request)

    async def stop_in_the_reload(teardown):
        while not (project.run.rollouts_at(1).exists() and is_reloading()):
            await asyncio.sleep(0.005)
        teardown.fail(Stopped(signal.SIGINT))

    def is_reloading():
        return [path for path, _, _ in server.calls if path in ("/collective_rpc", "/resume")][-1] != "/resume"

    server.hook = slow_reload
    with pytest.raises(Stopped):
        train(beside=stop_in_the_reload)
    assert not is_paused(server) and project.checkpoints()


def test_a_server_whose_reload_failed_is_never_resumed(server, train):
    async def bad_reload(request, body, handler):
        if request.path == "/collective_rpc" and body["kwargs"]["weights_path"].endswith("step_2"):
            return web.Response(status=500, text="wrong shape")
        return await handler(request)

    server.hook = bad_reload
    with pytest.raises(TandemError, match="wrong shape"):
        train()
    assert is_paused(server)


@pytest.mark.slow
def test_a_signal_lets_a_running_update_finish(project, train, monkeypatch):
    updating, original = [], Learner.optim_step

    def slow_third_update(self, lr):
        if self.version == 2:
            updating.append(True)
            time.sleep(1)
        return original(self, lr)

    async def stop_in_the_update(teardown):
        while not updating:
            await asyncio.sleep(0.005)
        teardown.fail(Stopped(signal.SIGTERM))

    monkeypatch.setattr(Learner, "optim_step", slow_third_update)
    with pytest.raises(Stopped):
        train(beside=stop_in_the_update)
    assert project.checkpoints() == [2, 3] and not audit(project.run.root).breaches


@pytest.mark.slow
def test_a_late_trainer_gets_the_first_batch_exactly_once(project, server, monkeypatch):
    received, original = [], Learner.forward_backward
    monkeypatch.setattr(Learner, "forward_backward", lambda *args: (received.extend(args[1]), original(*args))[1])
    config = project.config(f"{urls_flag(server)} --max-steps 1 --trainer.address tcp://127.0.0.1:{free_port()}")
    with trainer_thread(config, delay=10):
        orchestrate_here(config)
    assert len(received) == 16


def test_an_address_with_nothing_behind_it_times_out_by_name(project, server):
    address = f"tcp://127.0.0.1:{free_port()}"
    with pytest.raises(TandemError, match=f"no trainer appeared at {address} within 0.5 s"):
        orchestrate_here(
            project.config(f"{urls_flag(server)} --trainer.address {address} --trainer.connect-timeout 0.5")
        )


@pytest.mark.slow
def test_a_step_and_a_generation_far_longer_than_any_time_out_are_waited_for(project, server, train, monkeypatch):
    async def slow(request, body, handler):
        await asyncio.sleep(4 if request.path == "/v1/completions" else 0)
        return await handler(request)

    original, server.hook = Learner.optim_step, slow
    monkeypatch.setattr(Learner, "optim_step", lambda *args: (time.sleep(4), original(*args))[1])
    timeouts = "--trainer.heartbeat-timeout 1 --inference.outage-timeout 2 --trainer.connect-timeout 3"
    train(f"--max-steps 1 --eval.env [] {timeouts}")
    assert project.checkpoints() == [1] and not project.groups("failed")


def test_the_handshake_names_a_difference_between_the_configs(project, server):
    theirs = project.config("--trainer.optim.lr 0.5")
    with trainer_thread(theirs), pytest.raises(InputError, match=r"trainer.optim.lr is 0.5 for the trainer, not 0.001"):
        orchestrate_here(project.config(urls_flag(server)))


@pytest.mark.slow
def test_the_address_of_a_dead_trainer_is_passed_over_even_if_its_pid_lives_on(project, server):
    project.run.root.mkdir()
    stale = {"address": f"tcp://127.0.0.1:{free_port()}", "nonce": "old", "pid": os.getpid(), "started": 0}
    project.run.trainer_address.write_text(json.dumps(stale))
    config = project.config(f"{urls_flag(server)} --max-steps 1")
    with trainer_thread(config, delay=2):
        orchestrate_here(config)
    assert project.checkpoints() == [1]


@pytest.mark.slow
def test_gradients_that_stay_not_finite_stop_the_run_and_the_rewards_are_named(project, train):
    project.set_reward("def many_a(completion): return 1e25 * (len(completion) % 2)")
    with pytest.raises(TandemError, match=r"not finite in 3 steps.*advantage of .*e\+2\d: scale the rewards down"):
        train("--max-steps 40")
    assert [line["grad_norm"] for line in project.steps()].count(None) == 3 and not any(
        project.run.weights.glob("*/.keep")
    )


@pytest.mark.slow
def test_a_data_check_may_take_longer_than_the_trainer_would_wait(project, server, train):
    project.set_reward("import time\ntime.sleep(3)\ndef many_a(completion): return len(completion)")
    train("--max-steps 1 --eval.env [] --trainer.connect-timeout 1")
    assert project.checkpoints() == [1]
