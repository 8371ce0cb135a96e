"""What a LoRA run hands on, and which weights it goes on from, through the commands."""

import json
import shutil

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from shared.config.adapters import with_adapters_merged
from shared.config.sources import load_config
from shared.errors import InputError, TandemError
from shared.modeling.rounding import round_model
from tandem.saved_models import check_weights
from tests.support.hub import Hub
from tests.support.models import load_reference, make_model
from tests.support.project import Project
from tests.support.threads import orchestrate_here, single_world, trainer_thread, wait_until
from trainer.learner import Learner

LORA = "--supervised --model.lora.rank 4 --eval.env []"
IN_BFLOAT16 = f"{LORA} --model.dtype bfloat16 --trainer.optim.lr 2e-5"
TOKENS = torch.arange(24)[None]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Its model is published in bfloat16, as most are."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := tmp_path / "project").mkdir()
    return Project(folder, publish(folder / "model"))


def publish(folder, seed=0):
    load_reference(make_model(folder, "qwen3", seed, hidden_size=128)).bfloat16().save_pretrained(folder)
    return folder


def train_here(project, flags):
    with trainer_thread(config := with_adapters_merged(project.config(flags))):
        orchestrate_here(config)
    return config


def with_adapter(base, adapter):
    return peft.PeftModel.from_pretrained(load_reference(base), adapter).merge_and_unload()


def share_kept(model, base, adapter):
    """How far the weights have gone along the adapter's update, as peft computes that."""
    found, start, wanted = (
        torch.nn.utils.parameters_to_vector(each.parameters()).double()
        for each in (model, load_reference(base), with_adapter(base, adapter))
    )
    return ((found - start) @ (wanted - start) / (wanted - start).square().sum()).item()


@pytest.mark.slow
def test_an_update_too_small_for_bfloat16_is_handed_on_and_the_next_run_folder_is_enough(project, command, tmp_path):
    base, adapter, second = project.folder / "model", project.run.weights_at(4), tmp_path / "second"
    train_here(project, IN_BFLOAT16)
    exact, merged = with_adapter(base, adapter), load_reference(adapter / "merged")
    torch.testing.assert_close(merged.state_dict(), exact.state_dict(), rtol=0, atol=1e-7)
    assert json.loads((adapter / "merged/config.json").read_text())["dtype"] == "float32"
    assert share_kept(exact.bfloat16(), base, adapter) < 0.3

    flags = f"{LORA} --model.dtype bfloat16 --model.name {adapter} --max-steps 2 --trainer.optim.lr 0.01"
    command("sft", f"{flags} --output-dir {second}").succeeds()
    assert share_kept(load_reference(second / "starting_model").bfloat16(), base, adapter) == pytest.approx(1, abs=0.15)
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(second / "weights/step_2", dtype=torch.float32)
    expected = opened(TOKENS).logits

    for folder in (base, project.run.root, tmp_path / "cache"):
        shutil.rmtree(folder)
    moved = second.rename(tmp_path / "moved")
    command("tandem", args=["export", moved / "checkpoints/step_2", tmp_path / "out"]).succeeds()
    shutil.rmtree(moved / "weights/step_2/merged")
    remerged = with_adapters_merged(project.config(f"--model.name {moved}/weights/step_2")).model.name
    for folder in (tmp_path / "out/merged", remerged):
        torch.testing.assert_close(load_reference(folder)(TOKENS).logits, expected, rtol=0, atol=1e-3)
    train_here(project, f"{flags} --output-dir {moved} --ckpt.resume-step latest --max-steps 3")
    settings = json.loads((moved / "weights/step_3/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(moved / "starting_model")


@pytest.mark.slow
def test_a_run_on_an_adapter_stays_with_its_weights_in_another_type_and_refuses_another_adapter(project, tmp_path):
    train_here(project, f"{LORA} --ckpt.keep-weights-every 2")
    flags = f"{LORA} --output-dir {tmp_path / 'second'} --model.name {project.run.weights_at(4)}"
    train_here(project, f"{flags} --max-steps 2")
    resumed = train_here(project, f"{flags} --ckpt.resume-step latest --model.dtype bfloat16")
    assert resumed.model.name == str(tmp_path / "second/starting_model")
    with pytest.raises(InputError, match="but the checkpoint was made with"):
        train_here(project, f"{flags} --ckpt.resume-step latest --model.name {project.run.weights_at(2)}")


@pytest.mark.slow
def test_other_weights_in_the_base_models_folder_are_refused(project, command, tmp_path):
    config = train_here(project, f"{LORA} --model.lora.merge false")
    shutil.copytree(project.folder / "model", tmp_path / "copy")
    publish(project.folder / "model", seed=1)
    resume = command("sft", f"{LORA} --ckpt.resume-step 2")
    export = command("tandem", args=["export", project.run.checkpoint_at(2), tmp_path / "out"])
    for each in (resume, export):
        assert each.wait() == 2 and "but training started from weights with the checksum" in each.output
    assert project.checkpoints() == [2, 4] and not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="has lost its base"):
        with_adapters_merged(project.config(f"--model.name {project.run.weights_at(4)} --output-dir {tmp_path}/new"))
    with pytest.raises(InputError, match="but training started from"):
        check_weights(config, project.run.weights_at(4))

    train_here(project, f"{LORA} --ckpt.resume-step latest --max-steps 5 --model.name {tmp_path / 'copy'}")
    assert project.steps()[-1]["step"] == 5


@pytest.mark.slow
def test_a_trainer_that_has_loaded_other_weights_refuses_the_state(project):
    """As one does that is restarted in the middle of a run."""
    train_here(project, f"{LORA} --max-steps 2")
    publish(project.folder / "model", seed=1)
    with trainer_thread(config := project.config(f"{LORA} --ckpt.resume-step latest")) as trainer:
        wait_until(lambda: "service" in trainer)
        publish(project.folder / "model")
        with pytest.raises(TandemError, match=r"trainer reports: .* but training started from"):
            orchestrate_here(config)


@pytest.mark.slow
def test_a_hub_model_is_held_to_its_revision(project, command, tmp_path):
    with Hub(tmp_path) as hub:
        first = publish(hub.repositories / "owner/model")
        flags = f"{LORA} --model.name owner/model --max-steps 2"
        command("sft", flags, hub.environ).succeeds()
        [revision] = (each.name for each in tmp_path.glob("hf_hub_cache/models--owner--model/snapshots/*"))
        first = first.rename(first.with_name("model@first"))
        publish(hub.repositories / "owner/model", seed=1)

        resume = command("sft", f"{flags} --ckpt.resume-step latest --max-steps 3", hub.environ)
        assert resume.wait() == 2 and f"but training started from revision {revision}" in resume.output
        shutil.rmtree(tmp_path / "hf_hub_cache")
        args = ["export", project.run.checkpoint_at(2), tmp_path / "out"]
        command("tandem", env=hub.environ, args=args).succeeds()
    expected = with_adapter(first, project.run.weights_at(2)).state_dict()
    torch.testing.assert_close(load_reference(tmp_path / "out/merged").state_dict(), expected, rtol=0, atol=1e-6)
    for adapter in (project.run.weights_at(2), tmp_path / "out"):
        settings = json.loads((adapter / "adapter_config.json").read_text())
        assert (settings["base_model_name_or_path"], settings["revision"]) == ("owner/model", revision)


@pytest.mark.slow
def test_an_earlier_releases_merged_folder_serves_only_the_runs_that_began_on_it(project, tmp_path):
    train_here(project, IN_BFLOAT16)
    merged = (adapter := project.run.weights_at(4)) / "merged"
    for record in (adapter / "base_model.json", merged / "merged_from.json"):
        record.unlink()
    weights, settings = merged / "model.safetensors", merged / "config.json"
    save_file({name: each.bfloat16() for name, each in load_file(weights).items()}, weights)
    settings.write_text(settings.read_text().replace('"float32"', '"bfloat16"'))
    flags = f"{IN_BFLOAT16} --output-dir {tmp_path / 'second'}"
    with trainer_thread(config := project.config(f"{flags} --model.name {merged} --max-steps 2")):
        orchestrate_here(config)
    shutil.rmtree(tmp_path / "second/starting_model")

    assert train_here(project, f"{flags} --model.name {adapter} --ckpt.resume-step latest").model.name == str(merged)
    fresh = with_adapters_merged(project.config(f"--model.name {adapter} --output-dir {tmp_path / 'third'}"))
    assert share_kept(load_reference(fresh.model.name), project.folder / "model", adapter) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("kind", ["llama", "moe", "sd3"])
def test_tied_weights_experts_and_pipelines_keep_a_small_update_too(model_of, pipeline_of, tmp_path, kind):
    def load(folder):
        if config.diffusion:
            return diffusers.DiffusionPipeline.from_pretrained(folder).transformer
        return load_reference(folder)

    base, adapter = (pipeline_of if kind == "sd3" else model_of)(kind), tmp_path / "adapter"
    config = load_config({"model": {"name": str(base), "dtype": "bfloat16", "lora": {"rank": 4}}}, [], {})
    learner, generator = Learner(config, single_world()), torch.Generator().manual_seed(0)
    for parameter in (each for name, each in learner.parameters.items() if "lora_B" in name):
        parameter.detach().to_local().normal_(std=5e-5, generator=generator)
    learner.policy.exporter.export(adapter)()
    learner.policy.exporter.merge(adapter)()
    round_model(adapter / "merged", tmp_path / "rounded")

    def flat(model):
        return torch.cat([each.detach().flatten() for _, each in sorted(model.named_parameters())]).double()

    start = flat(computed_with := load(base).bfloat16().float())
    update = flat(peft.PeftModel.from_pretrained(computed_with, adapter).merge_and_unload()) - start
    torch.testing.assert_close(flat(load(adapter / "merged")) - start, update, rtol=0, atol=1e-7)
    to_nearest, at_random = (
        ((flat(load(folder).bfloat16()) - start) @ update / update.square().sum()).item()
        for folder in (adapter / "merged", tmp_path / "rounded")
    )
    assert to_nearest < 0.5 and at_random == pytest.approx(1, abs=0.3)
