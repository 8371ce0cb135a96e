"""The rule for failures, with real workers: a reply's failure ranks lowest, and the machinery's is no number."""

import asyncio
import json

import pytest

from orchestrator.algorithms.loading import open_algorithm
from orchestrator.rewards.styles import Progress
from orchestrator.rollouts.generation import Sampling
from orchestrator.workers.failures import Outage
from orchestrator.workers.pool import WorkerPools
from shared.config.sources import load_config
from shared.errors import TandemError
from shared.runtime.teardown import Teardown
from tests.orchestrator.envs.agents.test_runner import ASK
from tests.orchestrator.envs.test_episodes import call
from tests.support.scripted import ScriptedServer, play, save_scripted_model

# Each kind of code, around one grader. A reply is an expression, and "0" is graded without the service.
CODE = f"""{ASK}
from pathlib import Path
def grade(reply):
    if reply != "0":
        time.sleep(0.02)
        if Path(__file__).with_name("down").exists():
            raise RuntimeError("the service is down")
        if (once := Path(__file__).with_name("dies once")).exists():
            once.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
    return eval(reply)
def plain(completion): return grade(completion)
async def waits(completion): return grade(completion)
def together(completions): return list(map(grade, completions))
def agent(): return grade(ask("hi"))
def agent_with_clock(): return grade(ask(str(time.time())))
class Game:
    def reset(self): return "hi"
    def step(self, reply): return None, grade(reply)
class AsyncGame(Game):
    async def step(self, reply): return None, grade(reply)
def tool(text: str): return grade(text)
def slip(completion): return 0.1 if completion == "0" else float(completoin)
cache = {{}}
async def cached(completion):
    if completion not in cache and Path(__file__).with_name("down").exists():
        raise ConnectionError("the service is down")
    return cache.setdefault(completion, 1)
def once(text: str): Path(__file__).with_name(text).touch(exist_ok=False)
def fetch(text: str):
    if text == "nope" or Path(__file__).with_name("down").exists():
        raise type("HTTPError", (Exception,), {{}})("404" if text == "nope" else "503")
class Tools:
    def tool(self, text: str): return grade(text)
"""
KINDS = {
    "plain": {"reward": "code.py:plain"},
    "async": {"reward": "code.py:waits"},
    "group": {"reward": "code.py:together"},
    "agent": {"agent": "code.py:agent"},
    "agent with a clock": {"agent": "code.py:agent_with_clock"},
    "class": {"environment": "code.py:Game"},
    "async class": {"environment": "code.py:AsyncGame"},
}


class SeededServer(ScriptedServer):
    """Like a real server, it gives the same reply to a request that comes again."""

    async def generate(self, prompt, sampling):
        if sampling.seed not in self.sent:
            self.sent[sampling.seed] = await super().generate(prompt, sampling)
        return self.sent[sampling.seed]


def with_groups(folder, env, scenario):
    """`scenario` gets a function from a group's replies to its rollouts."""
    tokenizer = save_scripted_model(folder / "model")
    (folder / "code.py").write_text(CODE)
    (folder / "data.jsonl").write_text('{"prompt": "hi", "answer": "7"}')
    env = json.loads(json.dumps({"data": f"{folder}/data.jsonl"} | env).replace("code.py", f"{folder}/code.py"))
    config = load_config({"model": {"name": str(folder / "model")}, "env": [env]}, [], {})

    async def main():
        async with Teardown() as teardown:
            algorithm = await open_algorithm(config, config.env, WorkerPools(folder / "log", teardown))
            envs = algorithm.envs

            async def group(replies, n=None):
                server = SeededServer(tokenizer, replies)
                server.sent = {}
                episodes = await envs["default"].generate(0, server, Sampling(n or len(replies), 1.0, 300, 0))
                return await algorithm.assign_advantages(await envs["default"].score(0, episodes, Progress(0, 1)))

            await scenario(group)

    asyncio.run(main())


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "agent with a clock"])
def test_a_reply_that_makes_the_code_raise_or_exit_ranks_lowest_and_harms_no_other(tmp_path, kind):
    async def scenario(group):
        rollouts = await group(["1 / 0", "3", "os._exit(3)", "-2", "None"])
        by_reply = {each.payload.completion: each for each in rollouts}
        rewards = {reply: each.reward for reply, each in by_reply.items()}
        assert rewards == {"1 / 0": -2, "3": 3, "os._exit(3)": -2, "-2": -2, "None": None}
        assert {reply for reply, each in by_reply.items() if not each.failure} == {"3", "-2"}
        assert (by_reply["1 / 0"].advantage, by_reply["1 / 0"].size) == (-1.25, 6)
        assert "ZeroDivisionError" in by_reply["1 / 0"].failure
        assert by_reply["1 / 0"].reward_parts == by_reply["-2"].reward_parts

    with_groups(tmp_path, KINDS[kind], scenario)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "agent"])
def test_three_endless_loops_beside_three_right_programs_count_in_the_mean(tmp_path, kind):
    async def scenario(group):
        rollouts = await group(["1", "time.sleep(99)"] * 3)
        assert sorted((each.reward, each.advantage) for each in rollouts) == [(0, -0.5)] * 3 + [(1, 0.5)] * 3
        assert all("took more than 1 s" in each.failure for each in rollouts if not each.reward)

    with_groups(tmp_path, KINDS[kind] | {"reward_timeout": 1, "turn_timeout": 1}, scenario)


@pytest.mark.parametrize("kind", KINDS)
def test_an_outage_or_a_killed_worker_becomes_no_number(tmp_path, kind):
    async def scenario(group):
        (down := tmp_path / "down").touch()
        with pytest.raises(Outage, match="the service is down") as caught:
            await group(["1", "2"])
        assert not caught.value.has_worked and 'code.py", line' in caught.value.traceback
        down.unlink()
        await group(["1", "2"])
        await group(["0", "0"])  # the newest successes would still pass in an outage
        down.touch()
        with pytest.raises(Outage, match="the service is down") as caught:
            await group(["1", "2"])
        assert caught.value.has_worked
        down.unlink()
        (tmp_path / "dies once").touch()
        assert [each.reward for each in await group(["1"] * 9, n=2)] == [1, 1]
        assert not (tmp_path / "dies once").exists()

    with_groups(tmp_path, KINDS[kind] | {"max_open_episodes": 1, "max_concurrent_calls": 1}, scenario)


@pytest.mark.parametrize("tool", ["tool", "Tools"])
def test_the_model_is_told_of_its_own_error_in_a_tool_but_not_of_an_outage(tmp_path, tool):
    async def scenario(group):
        await group([call("tool", text="1"), "7"], n=1)
        [rollout] = await group([call("tool", text="1 / 0"), "7"], n=1)
        assert (rollout.reward, rollout.failure) == (1, None) and "ZeroDivisionError" in rollout.payload.completion
        (tmp_path / "down").touch()
        with pytest.raises(Outage, match="the service is down"):
            await group([call("tool", text="1"), "7"], n=1)

    with_groups(tmp_path, {"tools": [f"code.py:{tool}"], "reward": "exact_match"}, scenario)


def test_an_outage_shows_though_the_latest_successes_all_did_without_the_service(tmp_path):
    async def scenario(group):
        await group(["1", "2"])
        await group(["0"] * 40)
        (tmp_path / "down").touch()
        with pytest.raises(Outage, match="the service is down"):
            await group(["1", "2"])

    with_groups(tmp_path, KINDS["async"], scenario)


def test_an_outage_shows_though_a_cache_answers_what_was_asked_before(tmp_path):
    async def scenario(group):
        await group(["1", "2"])
        (tmp_path / "down").touch()
        with pytest.raises(Outage, match="the service is down"):
            await group([f"new {number}" for number in range(16)])

    with_groups(tmp_path, {"reward": "code.py:cached"}, scenario)


def test_a_misspelled_name_stops_the_run_though_other_replies_never_reach_it(tmp_path):
    async def scenario(group):
        assert [each.reward for each in await group(["0", "0"])] == [0.1, 0.1]
        with pytest.raises(TandemError, match=r"(?s)a bug in the code.*completoin"):
            await group(["0", "1"])

    with_groups(tmp_path, {"reward": "code.py:slip"}, scenario)


def test_a_name_that_the_models_own_code_misspells_is_the_replys_fault(tmp_path):
    async def scenario(group):
        assert [each.reward for each in await group(["1", "completoin"])] == [1, 0]

    with_groups(tmp_path, KINDS["plain"], scenario)


def test_a_wrong_call_repeats_no_earlier_call_of_a_tool(tmp_path):
    async def scenario(group):
        await group([call("once", text="a"), "7"], n=1)
        (tmp_path / "a").unlink()
        [rollout] = await group([call("once", txt="b"), call("once", text="data.jsonl"), "7"], n=1)
        assert (rollout.reward, rollout.metrics["tools/errors"], (tmp_path / "a").exists()) == (1, 2, False)

    with_groups(tmp_path, {"tools": ["code.py:once"], "reward": "exact_match"}, scenario)


def test_a_tools_outage_shows_though_it_raises_as_it_does_for_a_wrong_call(tmp_path):
    async def scenario(group):
        await group([call("fetch", text="a"), call("fetch", text="nope"), "7"], n=1)
        (tmp_path / "down").touch()
        with pytest.raises(Outage, match="503"):
            await group([call("fetch", text="b"), "7"], n=1)

    with_groups(tmp_path, {"tools": ["code.py:fetch"], "reward": "exact_match"}, scenario)


def test_a_reward_that_compares_a_group_gets_the_rest_together(tmp_path):
    code = "def rank(completions): return [sum(int(a) > int(b) for b in completions) for a in completions]"
    rollouts = play(tmp_path, {"reward": "code.py:rank"}, ["5", "words", "9", "7"], code=code, n=4)
    assert [each.reward for each in rollouts] == [0, 0, 2, 1] and "ValueError" in rollouts[1].failure
