import json
from pathlib import Path

import pytest

from orchestrator.envs.builtin_rewards import exact_match, math, regex
from shared.errors import InputError
from tests.support.scripted import play

SOLUTIONS = Path(__file__).parents[4] / "shared" / "gsm8k" / "solutions-300.jsonl"


def test_rewards_are_summed_by_weight_and_each_is_kept(tmp_path):
    code = "async def size(completion, level, scale): return len(completion) * level * scale"
    rewards = ["exact_match", {"function": "code.py:size", "weight": -0.5, "args": {"scale": 2}}]
    row = {"Prompt": "hi", "ANSWER": 7, "Level": 3}
    right, wrong = play(tmp_path, {"reward": rewards}, ["7", "77"], code=code, row=row, n=2)
    assert (right.reward, right.reward_parts) == (-2, {"exact_match": 1, "size": 6})
    assert (wrong.reward, wrong.reward_parts) == (-6, {"exact_match": 0, "size": 12})


@pytest.mark.parametrize("value", ["None", "float('nan')", "1 / 0"])
@pytest.mark.parametrize("style", ["completion): return eval(completion)", "completions): return map_(completions)"])
def test_a_rollout_that_one_reward_fails_on_gets_no_reward_from_the_others(tmp_path, style, value):
    code = f"def map_(texts): return [eval(text) for text in texts]\ndef own({style}"
    good, bad = play(tmp_path, {"reward": ["exact_match", "code.py:own"]}, ["7", value], code=code, n=2)
    assert bad.reward is None and bad.failure.startswith("the reward own ")
    assert good.reward == (None if "map_" in style and value == "1 / 0" else 8)


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_reward_written_for_trl_gets_what_trl_would_give_it(tmp_path, is_chat):
    code = f"""
def own(prompts, completions, completion_ids, solution, trainer_state, log_metric, **kwargs):
    log_metric("seen", 1)
    assert kwargs["other"] == [None, None] and solution == [[7], [7]] and list(map(len, completion_ids)) == [2, 3]
    if {is_chat}:
        assert prompts == [[{{"role": "user", "content": "hi"}}]] * 2
        completions = [each[0]["content"] for each in completions]
    return [len(each) + trainer_state.global_step / trainer_state.max_steps for each in completions]
"""
    row = {"prompt": [{"role": "user", "content": "hi"}] if is_chat else "hi", "solution": [7], "other": None}
    rollouts = play(tmp_path, {"reward": "code.py:own"}, ["a", "bb"], code=code, row=row, n=2)
    assert [each.failure or each.reward for each in rollouts] == [1.3, 2.3]


def test_a_group_reward_may_abstain_only_beside_another(tmp_path):
    code = "def other_task(completions): return [None] * len(completions)\ndef short(completions): return [1]"
    for rewards, expected in [
        (["exact_match", "code.py:other_task"], 1),
        ("code.py:other_task", "the reward returned None"),
        ("code.py:short", "the reward returned [1], not a list of 2 numbers"),
    ]:
        first, _ = play(tmp_path, {"reward": rewards}, ["7", "8"], code=code, n=2)
        assert (first.failure or first.reward) == expected


@pytest.mark.parametrize(
    ("reward", "row", "message"),
    [
        ("regex", None, "needs a pattern"),
        ({"function": "regex", "args": {"pattern": "("}}, None, "no regular expression"),
        ({"function": "math", "args": {"patern": "a"}}, None, "takes no 'patern'"),
        ({"function": "regex", "args": {"pattern": "(?P<answer>.)"}}, {"prompt": "a"}, "row 1 has no answer"),
        ("exact_match", {"prompt": "a", "answer": " "}, "row 1 has no answer"),
        ("exact_match", {"prompt": "a", "answer": {"text": ["7"]}}, "row 1 has no answer"),
        ("maths", None, "should be one of exact_match, regex, math"),
        (["math", "math"], None, "needs a `name` of its own"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_at_the_start(tmp_path, reward, row, message):
    with pytest.raises(InputError, match=message):
        play(tmp_path, {"reward": reward}, [], row=row)


def test_exact_match_and_regex():
    assert [exact_match(" 007\n", each, "stop") for each in ("007", 7, ["a", "007"])] == [1, 0, 1]
    assert exact_match("7", 7.0, "stop") == exact_match("true", True, "stop") == 1
    assert exact_match("<think>8?</think> 7", 7, "stop") == 1
    assert [exact_match("7", 7, "length", allowed) for allowed in (False, True)] == [0, 1]
    assert [regex("A: 1\nA: 2", "stop", r"A: (?P<answer>\d)", each) for each in (1, 2)] == [0, 1]
    assert [regex(each, "stop", "^<a>.*</a>$") for each in ("<a>\n</a>", "<a>")] == [1, 0]


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        (r"So \boxed{\$1{,}018} in 2 days", "9 * 2 = <<9*2=18>>18\n#### 1,018", 1),
        ("It is 1018.00", 1018, 1),
        ("It is -1018", "1018", 0),
        (r"\boxed{0.5}", r"\frac{1}{2}", 1),
        (r"\boxed{2\sqrt{2}}", r"We get $\boxed{\sqrt{8}}$ from 3 steps.", 1),
        (r"\boxed{1 + x^2}", "x^2+1", 1),
        (r"\boxed{2}", r"2\pi", 0),
        ("18", "The answer is 18", 1),
        ("0.0000001", 1e-7, 1),
        (r"<think>\boxed{3}</think> 4", 3, 0),
        ("no idea", 3, 0),
        (r"\boxed{0.00001}", "1e-5", 1),
        ("The answer is 18", "18 dollars", 1),
        (r"\boxed{Yes}", "yes", 1),
        (r"\boxed{on}", "no", 0),
        (r"\boxed{5} no, wait. \boxed{72}", "72", 1),
    ],
)
def test_math(completion, answer, reward):
    assert math(completion, answer, "stop") == reward
    assert math(completion, answer, "length") == 0


@pytest.mark.skipif(not SOLUTIONS.exists(), reason="needs GSM8K's published solutions")
def test_math_agrees_with_the_labels_that_gsm8k_publishes():
    agreements = [
        math(each["solution"], row["ground_truth"].rpartition("A:")[2], "stop") == each["is_correct"]
        for row in map(json.loads, SOLUTIONS.read_text().splitlines())
        for each in row.values()
        if isinstance(each, dict)
    ]
    print(f"{sum(agreements)} of {len(agreements)} agree")
    assert len(agreements) == 1200 and sum(agreements) >= 0.99 * 1200
