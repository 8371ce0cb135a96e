import pytest

from orchestrator.rewards.builtin import exact_match, regex
from shared.errors import InputError
from tests.support.scripted import play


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
    assert bad.reward == (0 if value == "1 / 0" else None) and bad.failure.startswith("the reward own ")
    assert good.reward == 8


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


VERL_ROW = {
    "data_source": "sums",
    "prompt": [{"role": "user", "content": "hi"}],
    "reward_model": {"style": "rule", "ground_truth": "7"},
    "extra_info": {"index": 3},
}


@pytest.mark.parametrize("as_text", [False, True], ids=["nested", "as in a CSV"])
def test_rewards_written_for_verl_get_what_verl_would_give_them(tmp_path, as_text):
    code = """
def one(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    assert (data_source, extra_info["index"]) == ("sums", 3)
    return {"score": (solution_str == ground_truth) + bonus, "acc": solution_str == ground_truth, "pred": solution_str}
def batch(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
    return [{"score": 10 * (a == b), "size": {"characters": len(a)}} for a, b in zip(solution_strs, ground_truths)]
"""
    row = {name: str(value) if as_text else value for name, value in VERL_ROW.items()}
    rewards = [{"function": "code.py:one", "args": {"bonus": 0.5}}, "code.py:batch", "math"]
    right, wrong = play(tmp_path, {"reward": rewards}, ["7", "88"], code=code, row=row, n=2)
    assert (right.failure or right.reward, right.metrics) == (12.5, {"one/acc": 1, "batch/size.characters": 1})
    assert (wrong.reward, wrong.metrics) == (0.5, {"one/acc": 0, "batch/size.characters": 2})


@pytest.mark.parametrize("column", ["reward_model.ground_truth", "Labels.0.Value", "a.b"])
def test_a_dotted_name_reaches_a_field(tmp_path, column):
    row = VERL_ROW | {"answer": "other", "labels": [{"value": 7}], "a.b": 7, "a": {"b": 8}}
    assert play(tmp_path, {"reward": "exact_match", "answer_column": column}, ["7"], row=row)[0].reward == 1


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize(("argument", "value"), [("completion", "1"), ("completions", "[1, 1]")])
def test_what_is_given_to_log_metric_becomes_a_metric(tmp_path, kind, argument, value):
    code = f"{kind} f({argument}, log_metric): [log_metric('n', each) for each in (1, 2, 'x', 1e999)]; return {value}"
    for rollout in play(tmp_path, {"reward": "code.py:f"}, ["7", "8"], code=code, n=2):
        assert (rollout.failure or rollout.reward, rollout.metrics) == (1, {"f/n": 1.5})


def test_a_dict_without_a_score_fails_and_says_what_it_has(tmp_path):
    [rollout] = play(tmp_path, {"reward": "code.py:f"}, ["7"], code="def f(): return {'acc': 1}", once=True)
    assert rollout.failure == "the reward returned a dict with no `score` or `reward`, only ['acc']"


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
    assert [exact_match("007", each, "stop") for each in ("007", 7, ["a", "007"])] == [1, 0, 1]
    assert exact_match("7", 7.0, "stop") == exact_match("true", True, "stop") == 1
    assert [exact_match("7", 7, "length", allowed) for allowed in (False, True)] == [0, 1]
    assert [regex("A: 1\nA: 2", "A: 1\nA: 2", "stop", r"A: (?P<answer>\d)", each) for each in (1, 2)] == [0, 1]
    assert [regex(each, each, "stop", "^<a>.*</a>$") for each in ("<a>\n</a>", "<a>")] == [1, 0]
