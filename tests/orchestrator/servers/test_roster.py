"""Servers that join and leave a run which goes on."""

import asyncio
import signal

import pytest

from orchestrator.rollouts.generation import seed_for
from orchestrator.servers.roster import wanted_urls
from shared.errors import InputError, Stopped, TandemError
from tandem.audit import audit
from tandem.servers import change_servers
from tests.support.models import make_model
from tests.support.threads import orchestrate_here, trainer_thread, urls_flag, wait_until

ENDLESS = "--max-steps 100000 --ckpt.interval 1000 --eval.interval 5"


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr("orchestrator.servers.fleet.CHECK_SECONDS", 0.05)


def steering(project, steer):
    """`steer(more_steps)` runs on a thread beside the run, which is stopped afterwards."""

    def more_steps():
        before = len(project.steps())
        wait_until(lambda: len(project.steps()) >= before + 6)

    async def beside(teardown):
        await asyncio.to_thread(wait_until, project.steps)
        await asyncio.to_thread(steer, more_steps)
        teardown.fail(Stopped(signal.SIGTERM))

    return beside


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--model.lora.rank 2 --inference.weight-transport network"])
def test_every_server_is_replaced_and_no_group_is_lost_or_made_twice(project, start_server, flags):
    async def slowly(request, body, handler):
        await asyncio.sleep(0.1 * (request.path == "/v1/completions"))
        return await handler(request)

    def train(more, beside=None):
        with trainer_thread(config := project.config(f"{urls_flag(server)} {more}")):
            orchestrate_here(config, beside)

    server, second, third = (start_server(hook, flags) for hook in (slowly, slowly, None))

    def steer(more_steps):
        assert change_servers(project.run.root, [f"{second.url}/v1/"], [], 60) == dict.fromkeys(
            [server.url, second.url], "serving"
        )
        more_steps()
        assert change_servers(project.run.root, [], [server.url], 60) == {second.url: "serving"}
        assert not server.server.label.startswith("held:")
        server.stop()
        more_steps()
        assert change_servers(project.run.root, [], [second.url], 60) == {}
        second.stop()
        change_servers(project.run.root, [third.url], [], 60)
        more_steps()

    with pytest.raises(Stopped):
        train(f"{ENDLESS} {flags}", steering(project, steer))
    seeds = [body["seed"] for each in (server, second, third) for body in each.group_requests()]
    assert all(seeds.count(seed_for(0, group["group_id"])) == 1 for group in project.groups())
    assert {row["server"] for row in project.groups()} == {server.url, second.url, third.url}
    result = audit(project.run.root)
    assert not result.breaches and result.outcomes.keys() <= {"trained", "pending"} and max(result.staleness) <= 1
    assert all(line["tokens/generated"] >= 0 for line in project.steps())
    assert not any(line["eval/letters/incomplete"] for line in project.evals())

    train(f"--max-steps {project.checkpoints()[-1] + 1} {flags} --ckpt.resume-step latest")  # on the third alone


@pytest.mark.slow
def test_a_server_that_does_not_fit_or_vanishes_never_ends_the_run(project, start_server, train, tmp_path, caplog):
    other = start_server(flags=f"--model.name {make_model(tmp_path / 'other', 'gpt2')}")
    rented = start_server()

    def steer(more_steps):
        with pytest.raises(TandemError, match="It is refused"):
            change_servers(project.run.root, [other.url], [], 60)
        change_servers(project.run.root, [rented.url], [], 60)
        wait_until(rented.group_requests)
        rented.stop()
        with project.run.roster.open("a") as file:
            file.write("\r\nnode7:8000\r\n")
        more_steps()
        assert len(change_servers(project.run.root, [], [rented.url], 60)) == 2

    with pytest.raises(Stopped):
        train(ENDLESS, steering(project, steer))
    assert not (project.rollouts("failed") or other.group_requests() or audit(project.run.root).breaches)
    assert caplog.text.count("'node7:8000' is no server's URL") == 1
    train(f"--max-steps {project.checkpoints()[-1] + 1} --ckpt.resume-step latest")  # the unfit one is still listed


@pytest.mark.slow
def test_a_start_leaves_removed_servers_alone_and_takes_one_that_joins_as_it_waits(
    project, server, start_server, train
):
    project.run.root.mkdir()
    project.run.roster.write_text(f"-{server.url}")
    project.run.identity.write_text('{"run": "any"}')
    late = start_server()

    async def beside(teardown):
        await asyncio.to_thread(wait_until, project.run.roster_status.exists)
        project.run.roster.write_text(f"-{server.url}\n{late.url}")

    train("--max-steps 6 --eval.env []", beside)
    assert not server.calls and {row["server"] for row in project.groups()} == {late.url}


def test_the_last_line_about_a_server_counts():
    lines = ["http://b  # rented", "", "- http://a/", "-http://b", "http://c/v1", "http://b"]
    assert wanted_urls(["http://a", "http://d"], lines) == ["http://d", "http://b", "http://c"]


def test_the_command_says_when_there_is_no_run(project, monkeypatch):
    monkeypatch.setattr("shared.runtime.mailbox.SILENCE_SECONDS", 0.3)
    with pytest.raises(InputError, match="not a run folder"):
        change_servers(project.folder, [], [], 1)
    project.run.root.mkdir()
    project.run.identity.touch()
    with pytest.raises(TandemError, match="no run with servers answers"):
        change_servers(project.run.root, [], [], 1)


@pytest.mark.slow
def test_a_server_joins_a_run_that_has_started_its_own(project, server, command):
    rl = command("rl", ENDLESS)
    rl.wait_for("step 1/")
    listed = command("tandem", args=["servers", str(project.run.root), "--add", server.url]).succeeds().output
    assert f"{server.url}  serving" in listed and "serving: Tandem started it" in listed
    wait_until(lambda: server.url in {row["server"] for row in project.groups()})
    command("tandem", args=["servers", str(project.run.root), "--remove", server.url]).succeeds()
    rl.process.terminate()
    assert rl.wait() == 143 and "has left" in rl.output and not audit(project.run.root).breaches
