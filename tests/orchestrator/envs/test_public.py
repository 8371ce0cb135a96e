"""Public environments by name, with their real libraries."""

import importlib.util
import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import reasoning_gym as gym

from orchestrator.data.problems import read_problems
from orchestrator.envs.public.games import TextArenaGame
from orchestrator.envs.public.reasoning import make_rows, reasoning_gym
from shared.config import EnvConfig
from shared.errors import InputError
from tests.support.scripted import play
from tests.support.threads import free_port, wait_until

OPENENV = os.environ.get("TANDEM_TEST_OPENENV")


@pytest.mark.slow
def test_a_reasoning_gym_task_has_its_own_scoring_and_other_problems_for_evaluation(tmp_path):
    env = {"data": "reasoning-gym:chain_sum", "data_args": {"size": 500, "max_terms": 2, "max_digits": 1}}
    train, held_out = (list(read_problems(EnvConfig(**env), split)) for split in ("train", "test"))
    assert len(train) == len(held_out) == 500 and not {row["prompt"] for row in train} & {
        row["prompt"] for row in held_out
    }
    answer = train[0]["answer"]
    rollouts = play(tmp_path, env, [f"So <answer>{answer}</answer>", answer, f"{answer}, I think", "no"], n=4)
    assert train[0]["prompt"] in rollouts[0].payload.prompt and "<answer>" in rollouts[0].payload.prompt
    partly = gym.create_dataset("chain_sum").score_answer(f"{answer}, I think", {"answer": answer})
    assert [each.reward for each in rollouts] == [1, 1, partly, 0] and 0 < partly < 1


@pytest.mark.parametrize("task", ["arc_agi", "knight_swap", "prime_factorization"])
def test_a_tasks_own_answer_is_right_and_nonsense_is_scored(task):
    for row in make_rows(task, 3, 0, {}, "train"):
        columns = {name: value for name, value in row.items() if name.startswith("gym_")}
        assert reasoning_gym(f"<answer>{row['answer']}</answer>", "stop", **columns) == 1
        assert reasoning_gym("I do not know", "stop", **columns) < 0.1


def test_a_game_that_logs_a_number_as_a_message_goes_on():
    (game := TextArenaGame()).reset("Countdown-v0", {}, 0)
    assert isinstance(game.step("[0 1 +]")[0], str)


def test_a_textarena_game_is_played_to_its_reward_without_repeating_its_history(tmp_path):
    env = {"data": "textarena:GuessTheNumber-v0", "data_args": {"size": 1, "max_number": 10}}
    [rollout] = play(tmp_path, env, [f"[{number}]" for number in range(1, 11)])
    assert rollout.reward == 1 and rollout.num_turns > 1 and "between 1 and 10" in rollout.payload.prompt
    assert rollout.payload.completion.startswith("[1]</s>\nuser: The target number is higher.</s>\nassistant: [2]")


def test_games_that_share_a_worker_draw_their_own_random_numbers():
    def news(count):
        games = [TextArenaGame() for _ in range(count)]
        seen = [[game.reset("2048-v0", {}, 5)] for game in games]
        for move in ("[Up]", "[Left]", "[Down]", "[Right]"):
            for game, own in zip(games, seen, strict=True):
                own.append(game.step(move))
        return seen

    assert news(2) == news(1) * 2


@contextmanager
def openenv_server(kind):
    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    script, port = Path(__file__).parents[2] / "support" / "openenv_server.py", free_port()
    with subprocess.Popen(
        [OPENENV, "-P", script, str(port), kind], env=os.environ | {"GRADIO_ANALYTICS_ENABLED": "False"}
    ) as server:
        try:
            wait_until(is_listening)
            yield f"openenv:http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.mark.slow
@pytest.mark.skipif(not OPENENV, reason="TANDEM_TEST_OPENENV is not set")
@pytest.mark.parametrize(
    ("kind", "replies"),
    [("text", ["1", "7"]), ("json", ["seven", '{"value": "x"}', '{"value": 1}', 'So {"value": 7}'])],
)
def test_an_openenv_server_that_holds_one_session_serves_a_whole_group(tmp_path, kind, replies):
    with openenv_server(kind) as data:
        env = {"data": data, "data_args": {"size": 1, "seed": 3, "secret": 7}, "max_open_episodes": 2}
        rollouts = play(tmp_path, env, replies * 3, n=3)
    assert [(each.reward, each.num_turns) for each in rollouts] == [(0.75, len(replies))] * 3, rollouts[0].failure
    assert "user: Game 3. Guess." in rollouts[0].payload.prompt and ("schema" in rollouts[0].payload.prompt) == (
        kind == "json"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"data": "reasoning-gym:basic_arithmetics"}, r"no such task. The nearest are \['basic_arithmetic'"),
        ({"data": "reasoning-gym:chain_sum", "data_args": {"terms": 2}}, "unexpected keyword argument 'terms'"),
        ({"data": "reasoning-gym:chain_sum", "data_args": {"size": 10**9}}, "from 1 to 1,000,000"),
        ({"data": "textarena:ThreePlayerIPD-v0"}, "does not start for 1 or 2 players"),
        ({"data": "openenv:echo"}, "should name a running server"),
    ],
)
def test_a_mistake_is_named_at_the_start(env, message):
    with pytest.raises(InputError, match=message):
        read_problems(EnvConfig(**env))


@pytest.mark.parametrize("extra", ["reasoning-gym", "textarena"])
def test_a_missing_library_comes_with_its_extra(monkeypatch, extra):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=f"not installed. Run with `uv run --extra {extra}`"):
        read_problems(EnvConfig(data=f"{extra}:any"))
