"""Whole runs with an agent."""

import asyncio
import sys
from collections import Counter

import psutil
import pytest

from orchestrator.monitor.report import write_report
from tandem.audit import audit
from tandem.rollouts import Filters, show_rollouts
from tests.orchestrator.monitor.test_report import Page
from tests.orchestrator.test_deterministic import run, unsteady
from tests.orchestrator.test_failures import edit_choices
from tests.support.agents import use_an_agent
from tests.support.threads import urls_flag, wait_until

pytestmark = pytest.mark.slow

SMALL = "--groups-per-step 2 --group-size 2"


def test_episodes_span_syncs_and_a_resume_and_their_calls_are_shown(project, server, train, capsys):
    def record(body, choices):
        salts.add(body["cache_salt"])
        for choice in choices if body["temperature"] else ():
            sampled[(*body["prompt"], *choice["token_ids"])] += len(choice["token_ids"])

    async def slowly(request, body, handler):
        await asyncio.sleep(0.05 * (body["seed"] % 8) if request.path == "/v1/completions" else 0)
        return await edit_choices(record)(request, body, handler)

    use_an_agent(project)
    sampled, salts, server.hook = Counter(), set(), slowly
    train(f"{SMALL} --buffer.max-staleness 2")
    rows = project.rollouts()
    assert sum(sampled.values()) == sum(line["tokens/trained"] for line in project.steps()) and len(salts) > 2
    assert {row["num_turns"] for row in rows} == {5} and {len(row["sequences"]) for row in rows} <= {4, 5}
    assert [line["eval/letters/failed"] for line in project.evals()] == [0, 0, 0]
    train(f"{SMALL} --buffer.max-staleness 2 --ckpt.resume-step 2 --eval.env []")
    assert not project.rollouts("failed") and not audit(project.run.root).breaches

    capsys.readouterr()
    show_rollouts(project.run.root, Filters(), 1)
    assert " From reply 1, in a new conversation\n  user:\n  | " in capsys.readouterr().out
    write_report([project.run.root], project.run.report)
    assert {("h4", "From reply 1, in a new conversation"), ("b", "assistant")} <= set(Page(project.run.report).texts)


def trained(project):
    """The log lists calls that were made in parallel in the order in which they ended."""
    weights, rollouts, _ = project.outcome()
    return weights, [row | {"attachments": None} for row in rollouts]


def test_an_agents_run_can_be_deterministic(project):
    use_an_agent(project)
    flags = f"{SMALL} --deterministic --max-steps 3 --eval.env []"
    run(project, flags)
    first = trained(project)
    project.run.root.rename(project.folder / "first")
    run(project, flags, [unsteady(0), unsteady(1)])
    assert trained(project) == first


@pytest.mark.parametrize("sandbox", [False, pytest.param(True, marks=pytest.mark.sandbox)])
def test_sigkill_to_the_run_leaves_no_agent(project, server, command, sandbox):
    waits = "import subprocess; subprocess.run(['setsid', 'sleep', '999'])"
    project.configure(agent_command=[sys.executable, "-c", waits], sandbox=sandbox, pass_env=["LC_TEST_MARK"])
    rl = command("rl", f"{urls_flag(server)} {SMALL}")
    wait_until(lambda: len(rl.family("999")) >= 2)
    psutil.Process(rl.process.pid).kill()
    rl.assert_all_gone()
