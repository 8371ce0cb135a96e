import asyncio

import pytest

from orchestrator.workers.pool import WorkerPools
from orchestrator.workers.results import Result, as_number
from shared.config import EnvConfig
from shared.errors import InputError
from shared.runtime.teardown import Teardown


def score_all(tmp_path, source, completions, timeout=30, concurrency=64):
    (tmp_path / "reward.py").write_text(source)

    async def main():
        async with Teardown() as teardown:
            workers = WorkerPools(tmp_path / "log", teardown)
            env = EnvConfig(data="d", reward_timeout=timeout, max_concurrent_calls=concurrency)
            code = await workers.load(f"{tmp_path}/reward.py:f", "function", env)
            return await asyncio.gather(*(code({"completion": each}) for each in completions))

    return list(map(as_number, asyncio.run(main())))


def test_a_reward_may_use_signals_print_and_import_its_neighbours(tmp_path):
    (tmp_path / "neighbour.py").write_text("VALUE = 2")
    (tmp_path / "shared.py").write_text("raise SystemExit('a neighbour must not shadow a package')")
    source = """
import signal, neighbour, shared.errors
def f(completion, scale=3):
    signal.signal(signal.SIGALRM, print); signal.alarm(5); signal.alarm(0)
    print("noise")
    return len(completion) * neighbour.VALUE * scale
"""
    assert score_all(tmp_path, source, ["a", "bb"]) == [Result(6), Result(12)]


def test_what_a_reward_prints_or_raises_reaches_the_log_as_text(tmp_path):
    score_all(tmp_path, "def f(completion): print(completion); raise ValueError(completion)", ["\x1b[2J\u202e"])
    assert (tmp_path / "log").read_text().count("\\x1b[2J\\u202e") == 2


def test_what_its_subprocess_writes_reaches_the_log_as_text_too(tmp_path):
    source = "import subprocess\ndef f(completion): return subprocess.run(['printf', completion]).returncode"
    assert score_all(tmp_path, source, ["é\x1b[2J\\377"]) == [Result(0)]
    assert (tmp_path / "log").read_text() == "é\\x1b[2J\\xff"


def test_a_neighbour_that_a_package_of_ours_hides_is_named(tmp_path):
    (tmp_path / "shared.py").write_text("def f(completion): return 1")
    with pytest.raises(InputError, match=r"hides the shared\.py beside it"):
        score_all(tmp_path, "from shared import f", [])


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_what_is_no_number_is_a_failure_and_never_zero(tmp_path, kind):
    values = ["None", "float('nan')", "1 / 0", "'1'", "{1}", "10 ** 400", "True", "numpy.float32(0.5)"]
    scores = score_all(tmp_path, f"import numpy\n{kind} f(completion): return eval(completion)", values)
    assert [score.value for score in scores] == [None] * 6 + [1.0, 0.5]
    assert scores[2].failure == "raised ZeroDivisionError: division by zero"


def test_a_reward_that_spins_or_dies_fails_alone(tmp_path):
    spin = "re.match('(a+)+b', 'a' * 99)"
    calls = ["1", spin, "2", "os._exit(3)", "3", "os.kill(os.getpid(), 9)", "4", f"signal.alarm(0), {spin}", "5"]
    source = "import os, re, signal\ndef f(completion): return eval(completion)"
    scores = score_all(tmp_path, source, calls, timeout=1)
    assert [score.value for score in scores] == [1, None, 2, None, 3, None, 4, None, 5]
    assert [score.failure for score in scores[1::2]] == [
        "took more than 1 s",
        "lost its worker, which exited with code 3",
        "lost its worker, which was killed by SIGKILL",
        "took more than 1 s",
    ]


@pytest.mark.parametrize("bad", ["1 / 0", "os._exit(3)", "None"])
def test_quick_calls_that_go_together_still_fail_alone(tmp_path, monkeypatch, bad):
    monkeypatch.setattr("orchestrator.workers.pool.QUICK_SECONDS", 99)
    (tmp_path / "reward.py").write_text("import os\ndef f(text): return eval(text)")

    async def main():
        async with Teardown() as teardown:
            workers = WorkerPools(tmp_path / "log", teardown)
            code = await workers.load(f"{tmp_path}/reward.py:f", "function", EnvConfig(data="d"))
            return [await code.map([{"text": text} for text in texts]) for texts in ("12", "34", ["5", bad, "6"])]

    assert [[each.value for each in group] for group in asyncio.run(main())] == [[1, 2], [3, 4], [5, None, 6]]


def test_async_calls_are_open_together_and_time_out_alone(tmp_path):
    source = """
import asyncio
barrier = asyncio.Barrier(20)
async def f(completion):
    await (asyncio.sleep(99) if completion == "slow" else barrier.wait())
    return 1
"""
    scores = score_all(tmp_path, source, ["slow", *"x" * 20], timeout=1)
    assert scores == [Result(failure="took more than 1 s"), *[Result(1)] * 20]


def test_a_reward_may_hide_a_coroutine_or_spawn_a_process(tmp_path):
    source = """
import multiprocessing
async def inner(): return 2
def child(): ...
def f(completion):
    if completion == "hidden":
        return inner()
    process = multiprocessing.get_context("spawn").Process(target=child)
    process.start(), process.join()
    return process.exitcode
"""
    assert score_all(tmp_path, source, ["hidden", "spawn"]) == [Result(2), Result(0)]


def test_async_calls_keep_to_the_cap(tmp_path):
    source = """
import asyncio
open_calls = []
async def f(completion):
    open_calls.append(1)
    await asyncio.sleep(0.2)
    return len(open_calls) * open_calls.pop()
"""
    assert max(score.value for score in score_all(tmp_path, source, "x" * 9, concurrency=3)) == 3


@pytest.mark.parametrize(
    ("source", "message"), [("def g(): ...", "no function 'f'. It defines: g"), ("import absent", "No module named")]
)
def test_a_reward_that_does_not_load_is_named(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        score_all(tmp_path, source, [])
