"""What earlier versions stored. Every release must pass these with the fixtures as they are."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import datasets
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from orchestrator.checkpoint.config_changes import log_changed_settings
from orchestrator.migrations import FORMAT
from orchestrator.monitor.metrics_file import num_missing, read_metrics, write_metrics
from orchestrator.monitor.report import write_report
from orchestrator.monitor.rollout_log import read_rollouts
from shared.config.cli import to_toml
from shared.errors import TandemError
from tandem.audit import audit
from tandem.plan.calibration import workload_of
from tandem.rollouts import Filters, show_rollouts
from tests.orchestrator.monitor.test_report import Page
from tests.support.project import last_sequence
from tests.support.threads import orchestrate_here, trainer_thread, urls_flag

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.slow
@pytest.mark.parametrize("format", range(1, FORMAT + 1))
def test_a_stored_run_resumes_whole_and_every_command_reads_the_folder(project, start_server, train, capsys, format):
    shutil.copytree(FIXTURES / f"format_{format}", project.folder, dirs_exist_ok=True)
    checkpoint, flags = project.run.checkpoint_at(2), f"--model.name {project.folder}/model"
    assert json.loads((checkpoint / "manifest.json").read_text())["format"] == format
    pending = [group for row in datasets.load_from_disk(checkpoint / "buffer") for group in row["groups"]]
    ready = [group for group in pending if group["state"] == "ready"]
    assert ready and len(ready) < len(pending)

    server = start_server(flags=flags)
    train(f"{flags} {urls_flag(server)} --ckpt.resume-step 2 --max-steps 5 --trainer.optim.lr 0")
    assert [line["step"] for line in project.steps()] == [1, 2, 3, 4, 5]
    weights = load_file(project.run.weights_at(5) / "model.safetensors")
    torch.testing.assert_close(weights, load_file(project.folder / "step_2.safetensors"), atol=0, rtol=0)
    for group in ready:
        trained = [row for row in project.rollouts("trained") if row["group_id"] == group["group_id"]]
        assert not any(any(each.pop("choices", ())) for each in group["rollouts"])  # only a buffer has this column
        assert [{name: row[name] for name in group["rollouts"][0]} for row in trained] == group["rollouts"]
        assert {row["version"] for row in trained} == {group["version"]}
    assert len(server.group_requests()) == 12 - len(ready)

    result = audit(project.run.root)
    assert not result.breaches and result.outcomes["trained"] == 20
    for line in project.steps():
        rows = read_rollouts(project.run.rollouts_at(line["step"]))
        assert sum(row["length"] for row in rows) == line["tokens/trained"]
    assert len(workload_of(project.config(f"--plan.run {project.run.root}")).groups) == 20 - len(ready)
    whole = pq.read_table(project.run.rollouts, schema=pq.read_schema(project.run.rollouts_at(5)))
    assert (len(whole), whole["sequences"].null_count) == (80, 32 * (format == 1))
    write_report([project.run.root], project.run.report)
    oldest = pq.read_table(project.run.rollouts_at(1)).to_pylist()
    assert ("b", f"Reward {max(row['reward'] for row in oldest):.3g}") in Page(project.run.report).texts
    capsys.readouterr()
    show_rollouts(project.run.root, Filters(outcome="trained"), 0)
    assert capsys.readouterr().out.count("\ntrained, reward") == 80
    assert "prompt_ids" not in whole.column_names

    parent, branch = project.branch(2)
    train(f"{flags} {urls_flag(server)} {branch} --max-steps 3")
    result = audit(project.run.root)
    assert not result.breaches and result.outcomes["trained"] == 12
    assert project.run.rollouts_at(1).read_bytes() == parent.rollouts_at(1).read_bytes()


def test_the_changelog_gives_the_columns_that_format_2_stored():
    rows = pq.read_table(FIXTURES / "format_2" / "run" / "rollouts").to_pylist()
    assert rows and all(row | last_sequence(row) == row for row in rows)


@pytest.mark.slow
def test_format_1_is_compared_with_the_config_of_its_last_start(project, start_server, train, caplog):
    shutil.copytree(FIXTURES / "format_1", project.folder, dirs_exist_ok=True)
    flags = f"--model.name {project.folder}/model"
    project.run.config.write_text(to_toml(project.config(flags)))
    train(f"{flags} {urls_flag(start_server(flags=flags))} --ckpt.resume-step 2 --advantage.normalize")
    assert "advantage.normalize changed" in caplog.text and project.groups("expired")


def test_an_evaluation_that_left_out_its_failed_rollouts_reads_as_incomplete(tmp_path):
    newer = ({}, {"eval/a/incomplete": 0})
    write_metrics(path := tmp_path / "metrics.jsonl", [{"step": 0, "eval/a/failed": 3} | each for each in newer])
    assert [num_missing(line, "eval/a/reward") for line in read_metrics(path)] == [3, 0]


@pytest.mark.parametrize("supervised", [False, True])
def test_the_loss_that_format_2_saved_for_supervised_training_is_no_changed_setting(project, caplog, supervised):
    config = project.config("--supervised" if supervised else "")
    saved = config.without_secrets()
    saved["seed"], saved["trainer"]["loss"]["function"] = 99, "cross_entropy"
    log_changed_settings(config, SimpleNamespace(path="step_2", manifest=SimpleNamespace(config=saved)))
    assert "seed: 99" in caplog.text and ("trainer.loss.function" in caplog.text) != supervised


@pytest.mark.slow
def test_an_adapter_of_an_earlier_format_goes_on_with_the_layers_that_it_has_and_no_fewer(project, start_server):
    def train(flags):
        with trainer_thread(config := project.config(f"{lora} {urls_flag(server)} --eval.env [] {flags}")):
            orchestrate_here(config)

    server = start_server(flags=(lora := "--model.lora.rank 2"))
    with mock.patch("orchestrator.checkpoint.manifest.FORMAT", 3):
        train("--max-steps 1")
    flags = "--max-steps 2 --ckpt.resume-step latest --model.lora.target-modules"
    layers = [f"{each}_proj" for each in ("q", "k", "v", "o", "gate", "up", "down")]
    with pytest.raises(TandemError, match=r"has trained .*down_proj.* which model\.lora leaves out"):
        train(f"{flags} {json.dumps(layers[:4]).replace(' ', '')}")
    train(f"{flags} {json.dumps(layers).replace(' ', '')}")
    assert project.checkpoints() == [1, 2]
