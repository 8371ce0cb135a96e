"""Grids, slots and rankings by themselves, and whole sweeps as processes."""

import asyncio
import json
import random
import signal
import threading
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.monitor.metrics_file import is_step, read_metrics, write_metrics
from shared.errors import InputError, Stopped, TandemError
from shared.runtime.beacon import Beacon
from shared.runtime.layout import RunFolder, steps_in
from tandem.audit import audit
from tandem.sweep import Options, report_sweep, sweep
from tandem.sweep.grid import points_of, read_axes, split_values
from tandem.sweep.live import stop_sweep, sweep_status
from tandem.sweep.metric import warn_at_the_first_line
from tandem.sweep.ranking import Ranking
from tandem.sweep.record import Entry, Record
from tandem.sweep.runner import claim
from tandem.sweep.slots import divide, memory_on_a_cpu
from tests.orchestrator.monitor.test_report import Page
from tests.support.threads import urls_flag, wait_until

RATES, SEEDS = "trainer.optim.lr=1e-5,3e-5", "seed=0,1"


@settings(max_examples=30)
@given(st.lists(st.lists(st.text('a,[{"', max_size=4) | st.lists(st.booleans())), min_size=1, max_size=3))
def test_a_comma_in_a_list_or_a_text_parts_no_values(values):
    assert [json.loads(each) for each in split_values(",".join(map(json.dumps, values)))] == values


def test_a_grid_has_every_point_and_begins_with_one_seed(project):
    points = points_of(project.args(), read_axes([RATES, 'env.0.system-prompt="Hi, you",Go', SEEDS], []))
    found = [(each.config.seed, each.config.trainer.optim.lr, each.config.env[0].system_prompt) for each in points]
    assert found == [(seed, lr, text) for seed in (0, 1) for lr in (1e-5, 3e-5) for text in ("Hi, you", "Go")]


def test_recipes_and_empty_tables_can_be_swept(project):
    points = points_of(project.args(), read_axes(["@=grpo,gspo", "model.lora=true,false"], []))
    assert len({(each.config.trainer.loss.function, bool(each.config.model.lora)) for each in points}) == 4


@pytest.mark.parametrize(
    ("flags", "over", "said"),
    [
        ("", ["group_size=4,1", SEEDS], "with group_size=1 seed=0: .*at least 2"),
        ("", ["trainer.optim.rate=1,2"], "trainer.optim.rate"),
        ("", ["env.0.data=train.jsonl,lost.jsonl"], "lost.jsonl does not exist"),
        ("", ["inference.tensor_parallel=1,2"], "tensor_parallel=2: .*need GPUs"),
        ("", ["trainer.optim.lr=1e-5,0.00001"], "would train the same way"),
        ("", ["seed"], "a key and its values"),
        ("", ["seed=0,"], "a key and its values"),
        ("", [SEEDS, "seed=2"], "given twice"),
        ("--seed 3", [SEEDS], "given twice"),
        ("", ["output_dir=a,b"], "sets this key itself"),
        ("", [f"env.0.reward.0.args.api_key=sk-{'x7' * 20},b"], "holds a secret"),
        ("--ckpt.resume-step 2", [SEEDS], "goes on by itself"),
    ],
)
def test_a_mistake_in_any_point_is_refused_before_a_run_starts(project, monkeypatch, flags, over, said):
    monkeypatch.chdir(project.folder)
    with pytest.raises(InputError, match=said):
        sweep(project.args(flags), Options(over))
    assert not project.run.root.exists()


@pytest.mark.parametrize("metric", ["env/leters/reward", "eval/leters/reward"])
def test_a_metric_of_no_environment_is_refused_before_a_run_starts(project, metric):
    with pytest.raises(InputError, match=f"{metric} names no .* They are: "):
        sweep(project.args(), Options([SEEDS], metric=metric))
    assert not project.run.root.exists()


@pytest.mark.parametrize(
    ("metric", "nearest"),
    [("reward/maen", "reward/mean"), ("eval/x/rewad", "eval/x/reward"), ("loss", None), ("eval/x/reward", None)],
)
def test_a_misspelt_metric_is_named_at_the_first_line_that_could_have_it(
    tmp_path, monkeypatch, caplog, metric, nearest
):
    monkeypatch.setattr("tandem.sweep.metric.POLL_SECONDS", 0)
    step = {"step": 1, "time/step": 1, "reward/mean": 0, "reward/std": 0, "loss": 0}
    evaluation = {"step": 1, "time/eval": 1, "eval/x/reward": 0, "eval/x/length": 0}
    other, own = (step, evaluation) if metric.startswith("eval/") else (evaluation, step)

    async def said_after_each(*contents):
        record, said = Record([Entry(name, {}, {}, {}) for name in "ab"], metric=metric), []
        task = asyncio.create_task(warn_at_the_first_line(tmp_path, record))
        for lines in contents:
            write_metrics(RunFolder(tmp_path / "b").metrics, lines)
            await asyncio.sleep(0.01)
            said.append(list(caplog.messages))
        assert not task.done()  # which would end the sweep
        return said

    before, after = asyncio.run(said_after_each([other], [other, own]))
    assert not before and len(after) == bool(nearest)
    assert all(f"no run has logged {metric}. The nearest are {nearest}, " in each for each in after)


@pytest.mark.parametrize("checkpoint", [2, 3])
def test_stop_waits_for_a_live_sweep_and_names_a_run_that_lost_steps(tmp_path, monkeypatch, checkpoint):
    monkeypatch.setattr("shared.runtime.beacon.TICK_SECONDS", 0.01)
    asked, said, run = threading.Event(), [], RunFolder(tmp_path / "a")
    monkeypatch.setattr("shared.runtime.beacon.os.kill", lambda *_: asked.set())
    Record([Entry(name, {}, {}, {}) for name in "ab"]).write(tmp_path)
    write_metrics(run.metrics, [{"step": 3, "time/step": 1}])
    run.lock.touch()

    def live():
        with suppress(Stopped), claim(tmp_path), Beacon(run):
            asked.wait(20)
            run.checkpoint_at(checkpoint).mkdir(parents=True)
            raise Stopped(signal.SIGTERM)

    (thread := threading.Thread(target=live)).start()
    wait_until(run.status.exists)
    status = json.loads(sweep_status(tmp_path).as_json())
    assert (status["live"], status["runs"]["a"]["step"], status["runs"]["b"]) == (True, 3, None)
    if checkpoint == 3:
        stop_sweep(tmp_path, 20, said.append)
        assert "stopped with 0 of 2 runs done (by `tandem stop`)" in said[-1] and "b: not begun" in said[-1]
    else:
        with pytest.raises(TandemError, match=r"their last step saved: a\.$"):
            stop_sweep(tmp_path, 20, said.append)
    thread.join()
    stop_sweep(tmp_path, 20, said.append)
    assert said[-1].startswith("There is nothing to stop")


def test_a_folder_that_is_in_use_is_refused(project):
    with claim(project.run.root), pytest.raises(InputError, match="a live sweep"):
        sweep(project.args(), Options([SEEDS]))
    project.run.identity.write_text("{}")
    with pytest.raises(InputError, match="holds a single run"):
        sweep(project.args(), Options([SEEDS]))


def planned(project, flags, *over):
    """The states that this grid finds. Its runs are then marked as finished."""
    root, args = project.run.root, project.args(flags)
    record = Record.read(root)
    record.take_grid(root, args, points_of(args, read_axes(over, args)))
    states = {entry.folder: entry.state for entry in record.runs}
    for entry in record.runs:
        entry.state = "finished"
        RunFolder(root / entry.folder).checkpoint_at(1).mkdir(parents=True, exist_ok=True)
    record.write(root)
    return states


def test_a_run_is_known_by_its_config_when_the_grid_changes(project):
    assert planned(project, "", RATES) == {"lr-1e-5": "unfinished", "lr-3e-5": "unfinished"}
    assert planned(project, "--ckpt.keep 1", SEEDS, "trainer.optim.lr=0.00001") == {
        "lr-1e-5": "finished",
        "seed-1_lr-0.00001": "unfinished",
    }
    assert planned(project, "--trainer.optim.lr 3e-5", "group_size=4,8")["lr-3e-5"] == "finished"
    assert list(planned(project, "", RATES, SEEDS).values()) == ["finished"] * 3 + ["unfinished"]


def test_a_changed_base_is_refused_and_changed_code_is_named(project):
    planned(project, "", RATES)
    for flags, said in (("--max-steps 9", "max_steps: 4 -> 9"), ("--model.lora true", "model.lora: the default -> t")):
        with pytest.raises(InputError, match=said):
            planned(project, flags, RATES)
    project.set_reward("def many_a(): return 1")
    planned(project, "", RATES, SEEDS)
    notes = Ranking(project.run.root, Record.read(project.run.root)).notes()
    assert [note.partition(" changed")[0] for note in notes if "changed between" in note] == [
        f"{project.folder}/rewards.py"
    ]


@pytest.mark.parametrize(
    ("flags", "parallel", "expected"),
    [
        ("", None, ["a", "b", "c", "d", "e"]),
        ("", 2, ["abc", "def"]),
        ("--inference.colocate false", None, ["ab", "cd", "ef"]),
        ("--trainer.ranks 2", None, ["abc", "def"]),
        ("--trainer.ranks 2 --inference.colocate true", None, ["ab", "cd", "ef"]),
        ("--trainer.ranks 4 --supervised true", None, ["abcd"]),
        ("--trainer.ranks 2 --inference.urls ['http://127.0.0.1:1']", None, ["ab"]),
    ],
)
def test_each_run_gets_the_gpus_that_the_largest_needs(project, flags, parallel, expected):
    slots = divide([project.config()] * 4 + [project.config(flags)], list("abcdefg"), list(range(16)), parallel)
    assert ["".join(slot.gpus) for slot in slots] == expected
    assert [slot.variables["CUDA_VISIBLE_DEVICES"] for slot in slots] == [",".join(each) for each in expected]
    assert len(cores := [core for slot in slots for core in slot.cores]) == len(set(cores))


def test_cores_and_memory_limit_the_runs_on_a_cpu(project, monkeypatch):
    configs = [project.config()] * 8
    for num_fitting, expected in ((99, [[0, 1], [2, 3], [4, 5]]), (2.5, [[0, 1, 2], [3, 4, 5]])):
        memory = num_fitting * memory_on_a_cpu(configs[0])
        monkeypatch.setattr("tandem.sweep.slots.host_memory", lambda memory=memory: memory)
        assert [slot.cores for slot in divide(configs, [], list(range(6)), None)] == expected
    with pytest.raises(InputError, match="3 runs need 3 GPUs"):
        divide(configs, ["0", "1"], [0], 3)


def write_sweep(root, metric, scores):
    """`scores` has for each setting an array [seeds, evaluations]."""
    record = Record()
    for name, seeds in scores.items():
        for seed, curve in enumerate(seeds):
            folder = f"run{len(record.runs)}"
            record.runs.append(Entry(folder, {"key": name, "seed": str(seed)}, {}, {}, "finished"))
            lines = [{"step": 10 * n, "time/eval": 1, metric: float(value)} for n, value in enumerate(curve)]
            write_metrics(RunFolder(root / folder).metrics, lines)
    record.write(root)
    return record


@pytest.mark.parametrize(("metric", "sign"), [("eval/x/reward", -1), ("eval/x/loss", 1)])
def test_the_ranking_and_the_bands_agree_with_numpy(tmp_path, capsys, metric, sign):
    draw = np.random.default_rng(0)
    scores = {name: draw.normal(size=(count, 3)) for name, count in (("a", 2), ("<b>[i]", 5), ("c", 3))}
    rows = Ranking(tmp_path, write_sweep(tmp_path, metric, scores)).rows()
    order = sorted(scores, key=lambda name: sign * scores[name][:, -1].mean())
    assert [row[:2] for row in rows] == [(str(rank + 1), f"key={name}") for rank, name in enumerate(order)]
    for name, (*_, mean, error, _, behind) in zip(order, rows, strict=True):
        own, best = scores[name][:, -1], scores[order[0]][:, -1]
        assert (mean, error) == (f"{own.mean():.4g}", f"{own.std(ddof=1) / len(own) ** 0.5:.2g}")
        if name != order[0]:
            gap, variance = abs(own.mean() - best.mean()), own.var(ddof=1) / len(own) + best.var(ddof=1) / len(best)
            assert behind == f"{gap:.3g} ± {variance**0.5:.2g}"

    report_sweep(tmp_path, tmp_path / "report.html")
    page, printed = Page(tmp_path / "report.html"), [line.split() for line in capsys.readouterr().out.splitlines()]
    assert all(" ".join(row).split() in printed and ("td", row[1]) in page.texts for row in rows)
    traces = page.plots[metric]
    for seeds, band, line in zip(scores.values(), traces[::2], traces[1::2], strict=True):
        mean, error = seeds.mean(0), seeds.std(0, ddof=1) / len(seeds) ** 0.5
        assert line["y"] == pytest.approx(mean) and band["x"] == [0, 10, 20, 20, 10, 0]
        assert band["y"] == pytest.approx([*(mean + error), *(mean - error)[::-1]])


def test_a_score_that_is_not_final_or_not_whole_is_left_out_and_said_to_be(tmp_path):
    record = write_sweep(tmp_path, "eval/x/reward", {"a": [[0.2], [0.9], [0.9], [0.9]], "b": [[0.9]]})
    record.runs[1].state, record.runs[1].error, record.runs[2].state = "failed", "no memory", "unfinished"
    for entry in record.runs[3:]:
        path = RunFolder(tmp_path / entry.folder).metrics
        write_metrics(path, [*(lines := read_metrics(path)), lines[0] | {"step": 10, "eval/x/incomplete": 2}])
    write_metrics(RunFolder(tmp_path / "run0").changes, [{"step": 3, "text": "max_steps: 9 -> 5"}])
    ranking = Ranking(tmp_path, record)
    assert ranking.rows() == [("1", "key=a", "0.2", "", "1 of 4", ""), ("", "key=b", "", "", "0 of 1", "")]
    said = " ".join(ranking.notes())
    assert "seed=1 failed, and is left out: no memory" in said and "1 of the 5" in said and "incomplete" in said
    assert "seed=0 was changed by `tandem set`: max_steps: 9 -> 5" in said


def test_without_an_evaluation_the_last_quarter_of_training_counts(tmp_path):
    rewards = random.Random(0).sample(range(100), 40)
    lines = [{"step": n, "time/step": 1, "reward/mean": 0, "reward/unfiltered": each} for n, each in enumerate(rewards)]
    write_metrics(RunFolder(tmp_path / "run").metrics, lines)
    [row] = Ranking(tmp_path, Record([Entry("run", {"seed": "0"}, {}, {}, "finished")])).rows()
    assert float(row[2]) == pytest.approx(np.mean(rewards[30:]))


@pytest.mark.slow
def test_a_run_that_fails_does_not_end_the_rest_and_one_that_finished_is_not_repeated(project, server, command):
    project.write_data("bad.jsonl", [{"prompt": ""}])
    flags = f"{urls_flag(server)} --trainer.simulate.step-seconds 0.01 --max-steps 1 --eval.env []"
    first = command("tandem", args=["sweep", *project.args(flags), "--over", "env.0.data=./bad.jsonl,./train.jsonl"])
    assert first.wait() == 1, first.output
    bad, good = Record.read(project.run.root).runs
    assert (bad.state, good.state) == ("failed", "finished") and "bad.jsonl" in bad.error and bad.error in first.output
    log = RunFolder(project.run.root / good.folder).log("rl").read_text()
    assert sweep(project.args(flags), Options([f"env.0.data={project.folder}/train.jsonl"]))
    assert RunFolder(project.run.root / good.folder).log("rl").read_text() == log


@pytest.mark.slow
def test_a_sweep_with_a_misspelt_metric_is_stopped_by_its_folder_and_goes_on(project, server, command):
    (hold := project.folder / "hold").touch()
    project.set_reward(f"""
import os, time

def many_a(prompts, completions, trainer_state):
    while trainer_state.global_step >= 1 and os.path.exists({str(hold)!r}):
        time.sleep(0.05)
    return list(range(len(completions)))
""")
    flags = f"{urls_flag(server)} --trainer.simulate.step-seconds 0.01 --max-steps 2 --eval.env []"
    args, root = project.args(f"{flags} --buffer.max-staleness 0"), project.run.root
    first = command("tandem", args=["sweep", *args, "--over", SEEDS, "--metric", "reward/maen"])
    first.wait_for("no run has logged reward/maen. The nearest are reward/mean")
    assert ": running on " in sweep_status(root).as_text().splitlines()[0]
    said = command("tandem", args=["stop", str(root)]).succeeds().output
    assert first.wait() == 143 and "seed-0: stopped at step 1" in said and "seed-1: not begun" in said
    first.assert_all_gone()

    hold.unlink()
    with pytest.raises(InputError, match="The nearest are reward/mean"):
        sweep(args, Options(["seed=0"], metric="reward/maen"))
    assert sweep(args, Options(["seed=0"], metric="reward/mean"))
    assert [line["step"] for line in read_metrics(RunFolder(root / "seed-0").metrics)] == [1, 2]
    assert "finished with 1 of 1 runs done" in command("tandem", args=["status", str(root)]).succeeds().output


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_sweep_goes_on_after_ctrl_c_and_after_a_kill_and_can_be_widened(project, command):
    (hold := project.folder / "hold").write_text("2")
    project.set_reward(f"""
import pathlib, time

def many_a(prompts, completions, trainer_state):
    while trainer_state.global_step >= int(pathlib.Path({str(hold)!r}).read_text() or 0):
        time.sleep(0.05)
    return [each.count("a") for each in completions]
""")
    runs = [RunFolder(project.run.root / f"seed-{seed}") for seed in range(3)]

    def start(seeds):
        flags = "--max-steps 6 --ckpt.interval 99 --eval.env [] --buffer.max-staleness 0 --parallel 2"
        return command("tandem", args=["sweep", *project.args(flags), "--over", f"seed={seeds}"])

    def steps(run):
        return [line["step"] for line in read_metrics(run.metrics) if is_step(line)]

    first = start("0,1,2")
    wait_until(lambda: all(len(steps(run)) == 2 for run in runs[:2]) or first.process.poll(), 180)
    first.process.send_signal(signal.SIGINT)
    assert first.wait() == 130, first.output
    first.assert_all_gone()
    assert [list(steps_in(run.checkpoints)) for run in runs] == [[2], [2], []]

    hold.write_text("4")
    second = start("0,1")
    wait_until(lambda: all(len(steps(run)) == 4 for run in runs[:2]) or second.process.poll(), 180)
    second.process.kill()
    second.wait()
    with claim(project.run.root):  # it waits for them
        assert [max(steps_in(run.checkpoints)) for run in runs[:2]] == [4, 4]
    second.assert_all_gone()

    hold.write_text("99")
    assert "3 of 3" in start("0,1,2").succeeds().output
    assert all(steps(run) == [1, 2, 3, 4, 5, 6] and not audit(run.root).breaches for run in runs)
    assert "Running" not in start("0,1,2").succeeds().output
