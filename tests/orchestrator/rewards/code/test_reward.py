"""The reward in an environment: through its worker, and in `tandem check`."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.rewards.code import assertions, pairs
from orchestrator.sandbox.sandbox import SandboxError
from shared.errors import InputError
from tests.support.code import graded
from tests.support.scripted import play
from tests.tandem.test_check import check, no_weights  # noqa: F401

pytestmark = pytest.mark.sandbox

TESTS = ["assert f(1) == 1", "assert f(2) == 2"]
RIGHT, HALF = (f"```python\ndef f(n):\n    return {value}\n```" for value in ("n", 1))


def test_only_the_last_block_of_a_finished_answer_counts(tmp_path):
    replies = [f"{HALF}\nNo:\n{RIGHT}", f"{RIGHT}\n{HALF}", "def f(n): return n", RIGHT + " and" * 100]
    replies += ["```\nimport os; os.kill(os.getppid(), 9)\n```", "```\nwhile True: pass\n```"]
    reward = {"function": "code", "args": {"test_timeout": 0.2}}
    rollouts = play(tmp_path, {"reward": reward}, replies, row={"prompt": "a", "tests": TESTS}, n=6)
    assert [(each.reward, each.failure) for each in rollouts] == [(1, None)] + [(0, None)] * 5
    assert [each.metrics["code/tests_passed"] for each in rollouts] == [1, 0.5, 0, 0, 0, 0]
    assert [each.metrics["code/over_limit"] for each in rollouts] == [0] * 5 + [1]


def test_a_prefill_may_open_the_block_and_any_column_may_hold_the_tests(tmp_path):
    prompt = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "```python\ndef f(n):"}]
    reward, row = {"function": "code", "args": {"column": "a.b"}}, {"prompt": prompt, "a": {"b": TESTS}}
    rollouts = play(tmp_path, {"reward": reward}, ["\n    return n\n```", "\n    return 1\n```"], row=row, n=2)
    assert [each.reward for each in rollouts] == [1, 0]


@pytest.mark.slow
def test_all_tests_together_end_within_reward_timeout(tmp_path):
    reply, row = "```\nimport time\ndef f(n): time.sleep(0.1)\n```", {"prompt": "a", "tests": ["assert not f(1)"] * 200}
    [rollout] = play(tmp_path, {"reward": "code", "reward_timeout": 4}, [reply], row=row)
    assert (rollout.reward, rollout.failure, rollout.metrics["code/over_limit"]) == (0, None, 1)


@pytest.mark.parametrize(("args", "message"), [({"test_timeout": 0}, "greater than 0"), ({"seconds": 1}, "It takes")])
def test_bad_arguments_are_refused(tmp_path, args, message):
    with pytest.raises(InputError, match=message):
        play(tmp_path, {"reward": {"function": "code", "args": args}}, [])


@pytest.mark.parametrize(
    ("module", "script", "tests"), [(assertions, "checker_script", TESTS), (pairs, "program_script", [["1", "1"]])]
)
def test_a_checker_that_cannot_start_is_no_score(monkeypatch, module, script, tests):
    monkeypatch.setattr(module, script, lambda: "import missing")
    with pytest.raises(SandboxError, match="No module named 'missing'"):
        graded("def f(n): return n", tests)


def test_check_names_the_rows_whose_solutions_fail(project, no_weights):  # noqa: F811
    solutions = ["def f(n): return n", RIGHT, None, "def f(n): return 1"]
    rows = [{"prompt": "a", "tests": TESTS, "solution": each} for each in solutions]
    rows.append({"prompt": "a", "tests": [["1", "1"]], "solutions": json.dumps(["print(2)", "print(1)"])})
    project.write_data("train.jsonl", rows)
    project.configure(reward="code")
    result, output = check(project, f"{no_weights} --eval.env []")
    assert "of the first 5 rows, 4 have a solution, and 3 pass with it" in output
    assert result.faults == [
        "env letters, row 4: on its solution, code gives 0 (tests_passed 0.5, over_limit 0; assert f(2) == 2 failed)"
    ]


@pytest.mark.parametrize("name", ["train.csv", "train.parquet"])
def test_a_table_holds_tests_too_and_a_row_with_none_is_refused(project, no_weights, name):  # noqa: F811
    def write(*tests):
        rows = [{"prompt": "a", "tests": each, "solution": RIGHT} for each in tests]
        if name.endswith("parquet"):
            return pq.write_table(pa.Table.from_pylist(rows), project.folder / name)
        with (project.folder / name).open("w") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])

    project.configure(reward="code", data=name)
    write(TESTS)
    assert "1 have a solution, and 1 pass" in check(project, f"{no_weights} --eval.env []")[1]
    write(TESTS, None)
    with pytest.raises(InputError, match="row 2 has no tests"):
        check(project, f"{no_weights} --eval.env []")


@pytest.mark.parametrize(
    ("tests", "right"),
    [
        (TESTS, "  def f(n):\n    return __file__ and n"),
        ([["1", "1"]], "  import io, sys\n  sys.stdout = io.TextIOWrapper(sys.stdout.detach())\n  print(input())"),
    ],
)
def test_a_reply_runs_as_its_file_would_and_too_much_memory_is_over_the_limit(tmp_path, tests, right):
    replies = [f"```\n{source}\n```" for source in (right, "bytearray(2 << 30)")]
    rollouts = play(tmp_path, {"reward": "code"}, replies, row={"prompt": "a", "tests": tests}, n=2)
    assert [(each.reward, each.metrics["code/over_limit"]) for each in rollouts] == [(1, 0), (0, 1)]
