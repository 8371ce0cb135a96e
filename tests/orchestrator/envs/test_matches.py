"""TextArena's games for several players, against the same games driven directly."""

import asyncio
import json
import random
import re

import pytest
import textarena

from orchestrator.data.problems import read_problems
from shared.config import EnvConfig
from shared.config.sources import load_config
from shared.errors import InputError
from tandem.audit import audit
from tandem.check.text import TextCheck
from tandem.evaluate import evaluate
from tests.orchestrator.envs.agents.test_roles import rewards, trained
from tests.support.project import Project
from tests.support.scripted import ScriptedServer, play, text_of
from tests.support.threads import urls_flag
from tests.test_config_runs import text_model

MOVES = {
    "TicTacToe-v0": [*map("[{}]".format, range(9)), "pass"],
    "KuhnPoker-v0-train": ["[check]", "[bet]", "[call]", "[fold]"],
    "PigDice-v0-short": ["[roll]", "[roll]", "hold"],
    "ThreePlayerIPD-v0": ["hello", "[0 defect] [1 defect] [2 cooperate]"],
}


def directly(game, seed, num_players, choose, **settings):
    """Each move as (player, observation, move), and the rewards."""
    (env := textarena.make(game, **settings)).reset(num_players=num_players, seed=seed)
    moves, is_over = [], False
    while not is_over:
        player, observation = env.get_observation()
        moves.append((player, observation, choose()))
        is_over, _ = env.step(moves[-1][2])
    return moves, env.close()[0]


@pytest.mark.slow
@pytest.mark.parametrize(("game", "seed"), list(zip(MOVES, range(1, 5), strict=True)))
def test_self_play_shows_each_seat_what_textarena_does_and_gives_it_its_reward(tmp_path, game, seed):
    rng, num_players = random.Random(seed), 3 if "Three" in game else 2
    settings = {"num_rounds": 1} if "Three" in game else {"max_turns": 6} if "Pig" in game else {}
    moves, outcome = directly(game, seed, num_players, lambda: rng.choice(MOVES[game]), **settings)
    arguments = {"size": 1, "seed": seed} | settings | ({"num_players": 3} if "Three" in game else {})
    env, server = {"data": f"textarena:{game}", "data_args": arguments, "system_prompt": "Win."}, ScriptedServer()
    rollouts = play(tmp_path, env, [move for *_, move in moves], server=server, seq_len=4096)

    shown = [f"<s>system: Win.</s>\nuser: {observation}</s>\nassistant: " for _, observation, _ in moves]
    expected = [server.tokenizer.encode(each, add_special_tokens=False) for each in shown]
    assert list(map(text_of, server.prompts)) == list(map(text_of, expected)) and len(moves) > 2
    assert rewards(rollouts) == [(0, f"player_{seat}", outcome[seat]) for seat in range(num_players)]
    for seat, rollout in enumerate(rollouts):
        sampled = [text_of(each.token_ids[each.positions]) for each in rollout.payload.sequences]
        assert sorted(sampled) == sorted(f"{move}</s>" for player, _, move in moves if player == seat)


NIM = {"data": "textarena:Nim-v0", "data_args": {"size": 1, "piles": [3]}}


@pytest.mark.slow
def test_against_a_function_each_game_is_played_from_both_seats_and_only_the_models_moves_are_kept(tmp_path):
    env = NIM | {"opponent": "code.py:Bot"}
    rows = read_problems(EnvConfig(**env | {"data_args": {"size": 2}}))
    assert [(row["game_seed"], row["seat"]) for row in rows] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    code = "class Bot:\n    def __call__(self, observation): return '[0 1]'"
    env["max_open_episodes"] = 1
    won, lost, forfeited = play(tmp_path, env, ["[0 1]", "[0 1]", "[0 2]", "no", "no"], code=code, n=3)
    assert rewards([won, lost, forfeited]) == [(0, "player_0", 1), (1, "player_0", -1), (2, "player_0", -1)]
    assert (won.size, lost.size) == (12, 6) and all(each.endswith("assistant: [0 1]</S>") for each in trained(won))
    facts = [[each.metrics[f"game/{name}"] for name in ("win", "loss", "forfeit")] for each in (won, lost, forfeited)]
    assert facts == [[1, 0, 0], [0, 1, 0], [0, 1, 1]]


@pytest.mark.slow
def test_a_game_that_outgrows_its_limits_fails_for_each_seat_that_has_moved(tmp_path):
    rollouts = play(tmp_path, NIM | {"max_turns": 2}, ["[0 1]"] * 2, once=True)
    assert rewards(rollouts) == [(0, "player_0", 0), (0, "player_1", 0)]
    assert all("player_0 cannot move" in each.failure and "max_turns = 2" in each.failure for each in rollouts)


def test_an_opponents_random_numbers_differ_between_episodes_and_leave_the_games_alone(tmp_path):
    code = f"""
import random
def move(observation):
    print(random.random(), file=open({str(tmp_path / "drawn")!r}, "a"))
    return "[roll]"
"""
    env = {"data": "textarena:PigDice-v0", "data_args": {"size": 1, "max_turns": 4}, "opponent": "code.py:move"}
    moves, outcome = directly("PigDice-v0", 0, 2, lambda: "[roll]", max_turns=4)
    first, second = play(tmp_path, env, ["[roll]"] * 99, code=code, n=2, seq_len=4096)
    assert trained(first) == trained(second) and first.reward == outcome[0]
    assert first.num_turns == sum(player == 0 for player, *_ in moves)
    assert len(set((tmp_path / "drawn").read_text().split())) == 2 * (len(moves) - first.num_turns) > 0


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (NIM | {"opponent": "model"}, r"needs an \[opponent\] table"),
        (NIM | {"opponent": "random"}, "should be one of model, or a function"),
        (NIM | {"opponent": "code.py:move"}, "should take only the observation"),
        (NIM | {"reward": "exact_match"}, "reward has no effect in a game for several players"),
        ({"reward": "exact_match", "opponent": "code.py:move"}, "opponent is only for data from textarena"),
        ({"data": "textarena:GuessTheNumber-v0", "opponent": "code.py:move"}, "is for one player"),
        ({"data": "textarena:Nim-v0-raw"}, "shows its players no text"),
        ({"data": "textarena:QuantumTicTacToe-v0", "data_args": {"num_players": 1}}, "it has 2 players"),
    ],
)
def test_a_mistake_is_named_at_the_start(tmp_path, env, message):
    with pytest.raises(InputError, match=message):
        play(tmp_path, env, [], code="def move(board, seat): pass")


def test_an_opponent_that_nothing_plays_is_refused():
    with pytest.raises(InputError, match="no game is played against it"):
        load_config({"model": {"name": "-"}, "env": [NIM], "opponent": {"name": "-"}}, [], {})


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, text_model(tmp_path / "model"))
    game = {"data": "textarena:IteratedRockPaperScissors-v0", "data_args": {"size": 1, "num_rounds": 1}}
    project.configure(**game, reward=[], opponent="model")
    tables = project.config_path.read_text().replace("seq_len = 64", "seq_len = 1024")
    project.config_path.write_text(f'{tables}[opponent]\nname = "model"\n')
    return project


@pytest.mark.slow
def test_a_run_against_a_served_model_trains_none_of_its_tokens(project, start_server, train):
    rival = start_server()
    flags = f"--opponent.urls {json.dumps([rival.url])} --group-size 2 --groups-per-step 1 --max-steps 2"
    said = []
    asyncio.run(TextCheck(project.config(flags), "[rock]", 1, said.append).run())
    assert "role player_0 0 (win 0, draw 1" in "".join(said) and not rival.calls

    train(flags)
    seats = [re.findall(r"You are Player (\d)", text_of(body["prompt"])) for body in rival.bodies("/v1/completions")]
    assert seats and {seat for [seat] in seats} == {"0"}  # random text forfeits before the second player moves
    assert not rival.bodies("/collective_rpc") and not audit(project.run.root).breaches
    assert {(row["role"], row["reward"]) for row in project.rollouts("trained")} == {("player_0", -1)}
    assert {(row["role"], row["reward"], row["length"]) for row in project.rollouts("filtered")} == {("player_1", 1, 0)}
    scores = [*project.evals(), asyncio.run(evaluate(project.config(f"{flags} {urls_flag(start_server())}"), None))]
    for line in scores:
        assert (line["eval/letters/role/player_0/reward"], line["eval/letters/role/player_1/reward"]) == (-1, 1)
        assert (line["eval/letters/metric/game/win"], line["eval/letters/failed"]) == (0.5, 0)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_tandem_starts_the_opponents_server_beside_a_run_of_self_play(project, command):
    project.config_path.write_text(project.config_path.read_text().replace('opponent = "model"\n', "", 1))
    assert [env.opponent for _, env in project.config().named_envs] == [None, "model"]
    command("rl", "--group-size 2 --groups-per-step 1 --max-steps 1").succeeds()
    assert project.run.log("opponent").exists()
    assert [line["eval/letters/metric/game/opponent_forfeit"] for line in project.evals()] == [0.5, 0.5]
