"""Each way of doctoring a run is a breach."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shared.errors import InputError
from tandem.audit import audit


def rewrite(run, step, edit):
    table = pq.read_table(run.rollouts_at(step))
    pq.write_table(pa.Table.from_pylist(edit(table.to_pylist()), table.schema), run.rollouts_at(step))


def change_group(step, group_id, /, **fields):
    return lambda run: rewrite(run, step, lambda rows: [r | fields if r["group_id"] == group_id else r for r in rows])


@pytest.mark.slow
def test_every_doctoring_is_found(project, train, tmp_path):
    train()
    clean = audit(project.run.root)
    assert (clean.breaches, clean.outcomes, clean.staleness.total()) == ([], {"trained": 16}, 16)
    first = project.groups()[0]
    unused = min(set(range(40)) - {group["problem_id"] for group in project.groups()})
    doctorings = {
        "at staleness 2, bound 1": change_group(3, 9, version=0),
        "at staleness -1": change_group(3, 9, version=3),
        "group 0 is recorded 2 times": change_group(3, 9, group_id=0),
        "draw 0 was used by 2 groups": change_group(3, 9, draw=0, problem_id=first["problem_id"]),
        "was drawn 2 times in epoch 0": change_group(3, 9, problem_id=first["problem_id"]),
        "was skipped in epoch 0": change_group(3, 9, problem_id=unused),
        "no reason is recorded": change_group(3, 9, outcome="filtered"),
        "draw 9 is neither logged": lambda run: rewrite(run, 3, lambda rows: [r for r in rows if r["draw"] != 9]),
        "its file lists 17": lambda run: rewrite(run, 3, lambda rows: [*rows, rows[0]]),
        "step 4 are missing": lambda run: run.rollouts_at(4).unlink(),
        "step 2 are missing or unreadable": lambda run: run.rollouts_at(2).write_bytes(b"PAR1"),
        "holds rollouts of step 1": lambda run: shutil.copy(run.rollouts_at(1), run.rollouts_at(2)),
        "step 1 has 2 lines": lambda run: run.metrics.write_text(run.metrics.read_text() * 2),
        "no whole one is left": lambda run: shutil.rmtree(run.checkpoints),
    }
    for number, (breach, doctor) in enumerate(doctorings.items()):
        copy = type(project.run)(shutil.copytree(project.run.root, tmp_path / f"copy{number}"))
        doctor(copy)
        assert breach in "\n".join(audit(copy.root).breaches)


@pytest.mark.slow
def test_the_command_prints_the_counts_and_its_exit_code_tells(project, train, command):
    train("--buffer.max-staleness 0")
    output = " ".join(command("tandem", args=["audit", "run"]).succeeds().output.split())
    assert "trained 16 filtered 0" in output and "by staleness 0 16 ####" in output
    project.run.rollouts_at(1).unlink()
    assert command("tandem", args=["audit", "run"]).wait() == 1


def test_a_folder_without_a_run_is_not_clean(tmp_path):
    with pytest.raises(InputError, match="not a run folder"):
        audit(tmp_path)
