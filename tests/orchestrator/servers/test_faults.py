"""Telling a request's fault from a server's, and a server that hangs from one that is slow."""

import asyncio
import time
from unittest import mock

import pytest
from aiohttp import web

from inference.text.engine import Engine
from orchestrator.monitor.metrics_file import read_metrics
from orchestrator.monitor.report import write_report
from orchestrator.servers.calls import RateLimiter
from orchestrator.servers.engine import ServerError, Settings
from orchestrator.servers.server import Server
from orchestrator.servers.usage import Usage
from shared.runtime.tasks import now
from tandem.audit import audit
from tandem.plan.clock import run_virtually
from tests.orchestrator.monitor.test_report import Page
from tests.support.models import VOCAB
from tests.support.threads import urls_flag

EJECTED = "out of service"


def is_group(request, body):
    return request.path == "/v1/completions" and body["user"] == "rollout" and body["n"] > 1


@pytest.mark.slow
def test_a_problem_that_always_gets_a_500_fails_alone(project, server, train, caplog):
    async def fail_every_tenth(request, body, handler):
        if is_group(request, body) and VOCAB[body["prompt"][-3]] == "7":
            return web.Response(status=500, text="no luck")
        await asyncio.sleep(0.5 if request.path == "/v1/completions" else 0)
        return await handler(request)

    server.hook, server.sees_checks = fail_every_tenth, True
    train("--epochs 1 --max-steps 99 --groups-per-step 12 --buffer.max-staleness 3 --eval.env []")
    assert sorted(group["problem_id"] for group in project.groups("failed")) == [7, 17, 27, 37]
    assert len(project.groups()) == 36 and EJECTED not in caplog.text and not audit(project.run.root).breaches


@pytest.mark.slow
def test_a_429_is_waited_out_ever_more_patiently(project, server, train, caplog):
    async def busy_at_first(request, body, handler):
        if is_group(request, body) and len(times) < 4:
            times.append(time.monotonic())
            return web.Response(status=429)
        return await handler(request)

    times, server.hook = [], busy_at_first
    train("--max-steps 1 --groups-per-step 1 --eval.env []")
    assert len(server.group_requests()) == 5 and times[3] - times[2] > 1.5
    assert not project.rollouts("failed") and EJECTED not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("status", [500, 429])
def test_a_server_that_fails_all_but_the_smallest_requests_costs_no_problem(
    project, start_server, server, train, caplog, status
):
    async def out_of_memory(request, body, handler):
        return web.Response(status=status) if is_group(request, body) else await handler(request)

    broken = start_server(out_of_memory)
    train(f"{urls_flag(broken, server)} --eval.env [] --max-steps 2 --inference.stall-timeout 2")
    assert not project.rollouts("failed") and f"{broken.url} keeps failing groups" in caplog.text
    assert status != 429 or ("with 429" in caplog.text and "no progress" not in caplog.text)


@pytest.mark.slow
def test_a_request_that_is_lost_among_other_traffic_gets_a_warning(project, server, train, caplog):
    async def lose_the_first(request, body, handler):
        while is_group(request, body) and "answered no request of ours" not in caplog.text:
            await asyncio.sleep(0.05)
        return await handler(request)

    server.hook = lose_the_first
    train("--eval.env [] --max-steps 1 --inference.stall-timeout 0.4", lambda _: keep_busy(server))
    assert EJECTED not in caplog.text


@pytest.mark.slow
def test_an_adapter_whose_load_went_through_behind_a_504_is_loaded_again(project, server, train, caplog):
    async def give_up(request, body, handler):
        response = await handler(request)
        is_first = request.path == "/v1/load_lora_adapter" and body and server.bodies(request.path).count(body) == 1
        return web.Response(status=504) if is_first else response

    server.hook = give_up
    train("--model.lora.rank 2 --max-steps 2")
    assert EJECTED not in caplog.text and len(project.steps()) == 2


@pytest.mark.slow
@pytest.mark.parametrize("has_counter", [True, False])
def test_a_hung_servers_groups_move_and_it_rejoins_only_once_it_generates(
    project, start_server, server, train, caplog, has_counter
):
    async def hang(request, body, handler):
        if request.path == "/metrics" and not has_counter:
            return web.Response(status=404)
        if request.path == "/v1/completions" and project.steps() and not is_mended():
            held.append((body["user"], EJECTED in caplog.text))
            await asyncio.sleep(600)
        return await handler(request)

    def is_mended():
        return held.count(("check", True)) >= 1

    async def wait_for_it(request, body, handler):
        while is_group(request, body) and len(project.steps()) >= 5 and "Recovered" not in caplog.text:
            await asyncio.sleep(0.05)
        return await handler(request)

    held, second = [], start_server(hang)
    second.sees_checks, server.hook = True, wait_for_it
    train(f"{urls_flag(server, second)} --max-steps 8 --eval.env [] {stall(2)}", lambda _: keep_busy(server))
    assert ("rollout", False) in held and ("rollout", True) not in held
    assert caplog.text.index("counts as hung") < caplog.text.index(EJECTED) and caplog.text.count(EJECTED) == 1
    assert not project.rollouts("failed") and not audit(project.run.root).breaches

    [mark] = read_metrics(project.run.recoveries)
    assert f"{second.url} is back" in mark["text"] and "no progress" in mark["text"] and mark["step"] >= 5
    write_report([project.run.root], project.run.report)
    assert ("b", f"Step {mark['step']}") in Page(project.run.report).texts
    assert f'"x0": {mark["step"]}' in project.run.report.read_text()


def stall(seconds):
    return f"--inference.stall-timeout {seconds} --inference.outage-timeout 4"


async def keep_busy(server):
    """Its counter moves, as that of a server does which works on something long."""
    while True:
        server.server._engine.progress.count += 1
        await asyncio.sleep(0.1)


@pytest.mark.slow
def test_a_slow_server_is_not_a_hung_one(project, server, train, caplog, monkeypatch):
    original = Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: (time.sleep(0.2), original(self))[1])
    project.write_data("train.jsonl", [{"prompt": "1"}])
    train(f"--max-steps 1 --group-size 64 --sampling.max-tokens 25 --eval.env [] {stall(2)}")
    assert project.groups()[0]["generate_seconds"] > 3 and EJECTED not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 4])
def test_a_reload_that_is_turned_away_is_made_again(project, start_server, server, train, caplog, count):
    async def turn_away(request, body, handler):
        if request.path == "/collective_rpc" and project.steps() and len(refused) < count:
            refused.append(body)
            return web.Response(status=503)
        return await handler(request)

    refused, server.hook = [], turn_away
    train("--buffer.max-staleness 0")
    assert len(refused) == count and (EJECTED in caplog.text) == (count == 4) and "run folder" not in caplog.text
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-4


def test_a_stuck_server_that_never_joined_is_not_resumed_since_a_killed_run_may_have_left_it_half_loaded(project):
    async def main():
        engine = mock.AsyncMock(url="s")
        server = Server(engine, Settings.of(project.config()), RateLimiter(None))
        server.mark_down(ServerError("it hangs", is_stuck=True))
        await server.prove()
        return engine.method_calls, server.is_stuck

    assert asyncio.run(main()) == ([], False)


def test_a_groups_time_limit_stands_still_while_its_server_sleeps():
    async def main():
        (usage := Usage()).set_in_service(True)
        asyncio.get_running_loop().call_later(4, usage.set_paused, True)
        asyncio.get_running_loop().call_later(104, usage.set_paused, False)
        with pytest.raises(TimeoutError):
            async with usage.timeout(10):
                await asyncio.sleep(1000)
        return now()

    assert run_virtually(main()) == pytest.approx(110, abs=0.2)
