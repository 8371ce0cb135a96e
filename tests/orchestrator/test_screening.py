"""Whole runs with `buffer.screen`. tests/simulation has them under faults."""

import asyncio
import shutil
import signal
from collections import defaultdict

import pytest

from orchestrator.buffer.screening import SCREENED_OUT, SKIPPED
from orchestrator.monitor.report import write_report
from shared.errors import InputError, Stopped, TandemError
from tandem.audit import audit
from tandem.plan.calibration import workload_of
from tandem.rollouts import Filters, show_rollouts
from tests.orchestrator.envs.agents.test_roles import ASK
from tests.orchestrator.test_deterministic import run, unsteady
from tests.support.marks import exhaustive
from tests.support.project import ImageProject
from tests.tandem.test_audit import rewrite

SCREEN = "--buffer.screen --buffer.screen-size 2"
COIN = "import zlib\ndef many_a(completion): return zlib.crc32(completion.encode()) % 2"
SHARE_OF_GROUP = """
import zlib
def many_a(completions):
    return [zlib.crc32(each.encode()) % 3 // 2 / len(completions) for each in completions]
"""
GAME = """
class Game:
    def reset(self, seed):
        return "abc"[seed % 3] + "abc"[seed // 3 % 3] + "abc"[seed // 9 % 3]
    def step(self, reply):
        return "b", 0
"""
AGENT = f"""{ASK}
import zlib
def run(prompt):
    first, _ = ask("first", prompt), ask("second", prompt)
    return {{"roles": {{"first": zlib.crc32(first.encode()) % 2, "second": 0}}}}
"""
ENVS = {
    "text": {},
    "game": {"environment": "own.py:Game", "max_turns": 2},
    "roles": {"agent": "own.py:run", "reward": []},
}


def groups_of(project):
    groups = defaultdict(list)
    for row in project.rollouts():
        groups[row["group_id"]].append(row)
    return groups


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "game", pytest.param("roles", marks=exhaustive)])
def test_a_group_is_the_one_that_it_would_be_without_screening_or_else_its_first_rollouts(project, train, kind):
    project.set_reward(SHARE_OF_GROUP)
    (project.folder / "own.py").write_text(AGENT if kind == "roles" else GAME)
    project.configure(**ENVS[kind])
    flags = "--eval.env [] --max-steps 1 --buffer.max-staleness 0 --groups-per-step 8"
    train(f"{flags} {SCREEN}")
    screened, [line] = groups_of(project), project.steps()
    assert not audit(project.run.root).breaches
    assert line["tokens/generated"] == sum(row["length"] for row in project.rollouts())
    shutil.rmtree(project.run.root)
    train(f"{flags} --groups-per-step {len(screened)}")

    def parts(rows, *more):
        tokens = [[each["token_ids"] for each in row["sequences"]] for row in rows]
        return tokens, [[row[name] for name in ("role", "episode", *more)] for row in rows]

    num_stopped = 0
    for number, whole in groups_of(project).items():
        first, own = whole[: len(whole) // 2], screened[number]
        if len({(row["role"], row["reward"]) for row in first}) == len({row["role"] for row in first}):
            assert parts(own) == parts(first) and {row["reason"] for row in own} == {SCREENED_OUT}
            num_stopped += 1
        else:
            assert parts(own, "outcome", "reward", "advantage") == parts(whole, "outcome", "reward", "advantage")
    assert line["groups/screened_out"] == num_stopped > 0 and line["groups/trained"] == 8


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", pytest.param("--model.lora.rank 2 --inference.colocate", marks=exhaustive)])
def test_a_stop_between_a_groups_stages_changes_no_bit_and_the_commands_read_the_run(project, capsys, flags):
    project.set_reward(COIN)
    project.write_data("train.jsonl", [{"prompt": str(number)} for number in range(4)])
    flags += f" {SCREEN} --deterministic --max-steps 6 --groups-per-step 2 --eval.env []"
    run(project, flags)
    unbroken = project.outcome()
    assert {row["reason"] for row in project.rollouts()} >= {None, SCREENED_OUT, SKIPPED}
    project.run.root.rename(project.folder / "unbroken")

    async def hold_a_second_stage(request, body, handler):
        if request.path == "/v1/completions":
            if body["seed"] - 2 in seeds and len(project.steps()) >= 2 and not held:
                held.append(body)
                await asyncio.sleep(0.5)
            seeds.add(body["seed"])
        return await handler(request)

    async def stop_once_held(teardown):
        while not held:
            await asyncio.sleep(0.005)
        teardown.fail(Stopped(signal.SIGTERM))

    seeds, held = set(), []
    with pytest.raises(Stopped):
        run(project, flags, [hold_a_second_stage], stop_once_held)
    run(project, f"{flags} --ckpt.resume-step latest", [unsteady(1), unsteady(2)])
    assert project.outcome() == unbroken and not audit(project.run.root).breaches
    assert sum(line["groups/skipped"] for line in project.steps()) == sum(
        row["reason"] == SKIPPED for row in project.rollouts()
    )

    write_report([project.run.root], project.run.report)
    show_rollouts(project.run.root, Filters(outcome="filtered"), 0)
    assert SCREENED_OUT in capsys.readouterr().out
    with pytest.raises(InputError, match=r"plan\.run: .* ran with buffer\.screen"):
        workload_of(project.config(f"--plan.run {project.run.root}"))
    with pytest.raises(InputError, match=r"buffer\.screen: the planner"):
        workload_of(project.config(SCREEN))

    skipped = {"problem_id": 9, "outcome": "filtered", "reason": SKIPPED}
    for epochs, is_breach in ((range(3, 10), False), ([10], True)):
        more = [skipped | {"epoch": epoch, "group_id": 900 + epoch} for epoch in epochs]
        rewrite(project.run, 1, lambda rows, more=more: rows + [rows[0] | each for each in more])
        assert (
            "problem 9 of letters got no rollout in 8 epochs" in "".join(audit(project.run.root).breaches)
        ) == is_breach


@pytest.mark.slow
def test_a_run_in_which_no_group_is_promising_stops_with_advice(project, train):
    project.set_reward("def many_a(completion): return 0")
    with pytest.raises(TandemError, match=rf"(?s)8 filtered: {SCREENED_OUT}.*too hard or too easy"):
        train(f"{SCREEN} --eval.env [] --buffer.max-consecutive-drops 8")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--buffer.screen @ ppo", r"buffer\.screen: with \[critic\]"),
        ("--buffer.screen --teacher.name {model}", r"buffer\.screen: with \[teacher\]"),
        ("--buffer.screen --buffer.pools.easy 0.2", r"buffer\.screen: buffer\.pools"),
        ("--buffer.screen --group-size 3", r"buffer\.screen: .* none of group_size = 3"),
        ("--buffer.screen --buffer.screen-size 1", r"buffer\.screen_size"),
        ("--buffer.screen-size 2", r"buffer\.screen_size: has no effect"),
    ],
)
def test_what_screening_cannot_judge_is_refused_by_name(project, model_of, flags, message):
    with pytest.raises(InputError, match=message):
        project.config(flags.format(model=model_of("llama")))


def test_diffusion_refuses_it_and_supervised_training_names_it_as_unused(project, pipeline_of, caplog):
    assert not project.config("--buffer.screen --supervised").buffer.screen and "buffer.screen" in caplog.text
    with pytest.raises(InputError, match=r"buffer\.screen: a diffusion model"):
        ImageProject(project.folder, pipeline_of("ddpm")).config("--buffer.screen")
