import asyncio
import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from shared.errors import InputError
from tandem.evaluate import evaluate
from tandem.export import export
from tandem.rollouts import Filters, show_rollouts
from tests.orchestrator.checkpoint.test_formats import FIXTURES
from tests.support.project import ImageProject
from tests.support.threads import orchestrate_here, single_world, trainer_thread, urls_flag


@pytest.fixture(autouse=True)
def one_world():
    with mock.patch("trainer.world.join_world", single_world):
        yield


def tensors_in(folder):
    return {str(path.relative_to(folder)): load_file(path) for path in folder.rglob("*.safetensors")}


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--model.lora.rank 2"])
@pytest.mark.parametrize("kind", ["text", "ddpm"])
def test_a_checkpoint_exports_as_the_run_itself_did(project, pipeline_of, start_server, tmp_path, kind, flags):
    if kind != "text":
        project = ImageProject(tmp_path, pipeline_of(kind))
    with trainer_thread(config := project.config(f"{urls_flag(start_server())} --max-steps 2 --eval.env [] {flags}")):
        orchestrate_here(config)
    export(project.run.checkpoint_at(2), tmp_path / "model", "float32", merge=True)

    tensors = tensors_in(tmp_path / "model")
    assert len(tensors) == 1 + bool(flags)
    torch.testing.assert_close(tensors, tensors_in(project.run.weights_at(2)), rtol=0, atol=0)
    with pytest.raises(InputError, match="exists already"):
        export(project.run.checkpoint_at(2), tmp_path / "model", "float32", merge=True)


@pytest.mark.parametrize("format", [1, 2])
def test_a_stored_checkpoint_that_has_moved_exports(tmp_path, format):
    shutil.copytree(FIXTURES / f"format_{format}", tmp_path, dirs_exist_ok=True)
    export(tmp_path / "run" / "checkpoints" / "step_2", tmp_path / "out", "bfloat16", merge=True)
    expected = {name: each.bfloat16() for name, each in load_file(tmp_path / "step_2.safetensors").items()}
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_eval_on_a_checkpoint_gives_the_runs_score_and_completions(project, server, train, command, capsys):
    train("--trainer.optim.lr 0.05")
    args = ["eval", *project.args(urls_flag(server)), "--weights", "run/checkpoints/step_2"]
    output = command("tandem", args=args).succeeds().output
    assert json.loads(output[output.index("{") :])["eval/letters/reward"] == project.evals()[1]["eval/letters/reward"]

    [folder] = (project.folder / "run-eval").iterdir()
    assert [path.name for path in folder.iterdir()] == ["evaluations"] and f"tandem rollouts {folder}" in output
    capsys.readouterr()
    show_rollouts(folder, Filters(), 0)
    alone = capsys.readouterr().out
    show_rollouts(project.run.root, Filters(step=2), 0, of_evaluation=True)
    assert capsys.readouterr().out == alone and alone.count("\nscored, reward") == 4
    assert "evaluation at step 2: letters problem 3" in alone and alone.rstrip().endswith("The answer\n  | 3")


@pytest.mark.slow
def test_eval_notices_weights_of_another_model(project, server, train, caplog):
    def run(weights, flags=""):
        caplog.clear()
        asyncio.run(evaluate(project.config(f"{urls_flag(server)} {flags}"), weights))
        return caplog.text

    train("--max-steps 2 --model.lora.rank 2")
    other, adapter = "--model.overrides.rms_norm_eps 0.1", project.folder / "adapter"
    with pytest.raises(InputError, match=r"model.overrides.rms_norm_eps = None, but the config has 0.1"):
        run(project.run.checkpoint_at(2), other)
    shutil.copytree(project.run.weights_at(2), adapter)
    assert "was trained with" not in run(project.run.weights_at(2)) + run(adapter)
    assert "was trained with model.overrides.rms_norm_eps" in run(project.run.weights_at(2), other)
    settings = json.loads((path := adapter / "adapter_config.json").read_text())
    path.write_text(json.dumps(settings | {"base_model_name_or_path": "other/model"}))
    assert "was trained with model.name = 'other/model'" in run(adapter)
