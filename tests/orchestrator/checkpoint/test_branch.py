import shutil

import pytest

from orchestrator.checkpoint.history import read_identity
from shared.errors import InputError
from tandem.audit import audit
from tests.support.threads import urls_flag

pytestmark = pytest.mark.slow


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_branch_goes_on_exactly_as_its_parent_did_and_leaves_it_alone(project, train, start_server):
    same = f"--deterministic {urls_flag(start_server(flags='--deterministic'))}"
    train(same)
    outcome, (parent, flags) = project.outcome(), project.branch(2)
    before = contents_of(parent.root)
    train(f"{same} {flags}")

    assert project.outcome() == outcome and contents_of(parent.root) == before
    assert read_identity(project.run).run != read_identity(parent).run
    assert project.checkpoints() == [2, 4] and not audit(project.run.root).breaches
    shutil.rmtree(parent.root)
    train(f"{same} {flags} --ckpt.resume-step 2")
    assert project.outcome() == outcome


def test_a_branch_with_other_data_needs_a_new_buffer_and_a_refusal_leaves_no_run(project, train):
    train("--max-steps 2")
    parent, flags = project.branch(2)
    project.write_data("train.jsonl", [{"prompt": f"c{number}"} for number in range(20)])
    for more, message in [
        ("", "has other data since the checkpoint"),
        ("--max-steps 2", "must be more than 2"),
        (f"--ckpt.start-from {parent.root}", "is no checkpoint. That run has .*step_2"),
        (f"--ckpt.start-from {parent.weights_at(2)}", "is no checkpoint. It is a model already"),
        (f"--output-dir {parent.root}", "Give the branch an output_dir of its own"),
    ]:
        with pytest.raises(InputError, match=message):
            train(f"{flags} {more}")
    train(f"{flags} --buffer.from-scratch --ckpt.resume-step latest")
    assert [step["step"] for step in project.steps()] == [1, 2, 3, 4] and not audit(project.run.root).breaches
    assert all(("c" in row["prompt"]) == (row["step"] > 2) for row in project.rollouts())


def test_a_branch_with_no_data_left_is_refused(project, train):
    project.write_data("train.jsonl", [{"prompt": f"c{number}", "answer": 1} for number in range(4)])
    train(once := "--epochs 1 --groups-per-step 2")
    with pytest.raises(InputError, match=r"epochs: .* used up the data at step 2"):
        train(f"{once} {project.branch(2)[1]}")
