"""What is loaded on each rank, and what is written."""

import errno
import os
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from shared.config import LoraConfig
from shared.errors import InputError, TandemError
from shared.modeling.loading import empty_model
from tests.support.marks import exhaustive
from tests.support.models import load_reference, make_multimodal_model
from tests.support.ranks import on_ranks, whole
from tests.support.threads import single_world
from tests.trainer.test_gradients import flat, gradient_of, make_calls, make_learner, plain_gradient
from tests.trainer.test_state import update
from trainer import export, state
from trainer.text.loading import adapt

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TOKENS = torch.arange(20)[None]
ADAPTERS = {"llama": [], "gpt2": [], "moe": [], "sinks": [], "hybrid": [], "hybrid moe": SEVEN}


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def export_all(world, folders, out):
    results = {}
    for kind, folder in folders.items():
        learner = make_learner(world, folder)
        results[kind] = update(learner)
        learner.policy.exporter.export(out / kind)()
        learner = make_learner(world, folder, lora={"rank": 2, "target_modules": ADAPTERS[kind]})
        for _ in range(2):
            update(learner)
        learner.policy.exporter.export(out / f"{kind} adapter")()
        world.sum({"published": 1})
        learner.policy.exporter.merge(out / f"{kind} adapter")()
    return results


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=exhaustive)])
def test_ranks_write_a_model_an_adapter_and_its_merge_together(model_of, tmp_path, ranks):
    folders = {kind: str(model_of(kind)) for kind in ADAPTERS}
    for kind, updated in on_ranks(ranks, export_all, tmp_path, folders, tmp_path).items():
        torch.testing.assert_close(dict(load_reference(tmp_path / kind).named_parameters()), updated, atol=0, rtol=0)
        assert set(tensors_in(tmp_path / kind)) == {*tensors_in(model_of(kind)), "lm_head.weight"}
        base = load_reference(folders[kind])(TOKENS).logits
        adapted = peft.PeftModel.from_pretrained(load_reference(folders[kind]), tmp_path / f"{kind} adapter")(
            TOKENS
        ).logits
        torch.testing.assert_close(
            load_reference(tmp_path / f"{kind} adapter/merged")(TOKENS).logits, adapted, atol=1e-3, rtol=0
        )
        assert (adapted - base).abs().max() > 0.05


def test_a_model_that_sees_keeps_its_class_and_its_vision_tower(tmp_path):
    published = make_multimodal_model(tmp_path / "model")
    learner = make_learner(single_world(), published)
    update(learner)
    learner.policy.exporter.export(tmp_path / "export")()
    before, after = tensors_in(published), tensors_in(tmp_path / "export")
    assert set(after) == {*before, "lm_head.weight"} and (tmp_path / "export/preprocessor_config.json").exists()
    assert all(torch.equal(after[name], before[name]) == ("visual" in name) for name in before)
    assert AutoConfig.from_pretrained(tmp_path / "export").architectures == ["Qwen3_5ForConditionalGeneration"]
    loaded = AutoModelForImageTextToText.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(loaded(TOKENS).logits, load_reference(tmp_path / "export")(TOKENS).logits)


@pytest.mark.slow
def test_its_adapter_has_the_published_names_and_the_server_applies_it(project, tmp_path, start_server):
    from tests.support.threads import orchestrate_here, trainer_thread, urls_flag

    published = make_multimodal_model(tmp_path / "model")
    flags = f"--model.name {published} --model.lora.rank 2 --buffer.max-staleness 0 --trainer.optim.lr 0.02"
    config = project.config(f"{flags} {urls_flag(start_server(flags=flags))}")
    with trainer_thread(config):
        orchestrate_here(config)
    final = project.run.weights_at(4)
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-4
    assert all(name.startswith("base_model.model.model.language_model.") for name in tensors_in(final))
    adapted = peft.PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(published), final)
    merged = AutoModelForImageTextToText.from_pretrained(final / "merged")
    torch.testing.assert_close(merged(TOKENS).logits, adapted(input_ids=TOKENS).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["moe", "sinks", "hybrid moe"])
def test_by_default_an_adapter_trains_the_experts_too(model_of, kind):
    weights = update(make_learner(single_world(), model_of(kind), lora={"rank": 2}))
    of_experts = [each for name, each in weights.items() if ".experts." in name and "lora_B" in name]
    assert len(of_experts) == 2 * 2 and all(each.any() for each in of_experts)


def test_a_state_whose_adapter_has_no_experts_loads_as_the_same_model(model_of, tmp_path, caplog):
    """Its targets are what the default once gave this family."""
    old = make_learner(single_world(), model_of("sinks"), lora={"rank": 2, "target_modules": SEVEN[:4]})
    resumed, exported = (make_learner(single_world(), model_of("sinks"), lora={"rank": 2}) for _ in range(2))
    for learner in (old, old, resumed):
        update(learner)
    state.Snapshot({"": old}, tmp_path / "state").write()
    state.check_fits({"": resumed}, tmp_path / "state")
    state.load({"": resumed}, tmp_path / "state")
    state.load_weights(exported.policy, tmp_path / "state")
    samples = make_calls()[-1]
    expected, *found = (np.concatenate(each.score(samples, 1.0)) for each in (old, resumed, exported))
    np.testing.assert_allclose(found, [expected] * 2, atol=1e-5)
    assert "leaves out the experts" in caplog.text and resumed.version == 2
    assert all(each.any() for name, each in update(resumed).items() if "lora_B" in name)


def test_the_usual_seven_names_adapt_attention_and_the_experts(model_of):
    names = "\n".join(make_learner(single_world(), model_of("moe"), lora={"target_modules": SEVEN}).parameters)
    assert "q_proj.lora_A" in names and "experts.base_layer.lora_A" in names and "experts.lora_A" in names
    assert ".gate." not in names
    with pytest.raises(InputError, match="name all of"):
        make_learner(single_world(), model_of("moe"), lora={"target_modules": ["down_proj"]})


def test_another_user_can_read_an_export(model_of, tmp_path):
    umask = os.umask(0o022)
    try:
        for name, lora in (("model", None), ("adapter", {"rank": 2})):
            make_learner(single_world(), model_of("llama"), lora=lora).policy.exporter.export(tmp_path / name)()
    finally:
        os.umask(umask)
    assert all(path.stat().st_mode & 0o044 == 0o044 for path in tmp_path.rglob("*"))


def export_to_a_full_disk(world, model, path):
    write, opened = make_learner(world, model).policy.exporter.export(path), Path.open

    def open_full(file, mode="r", *args, **options):
        if mode == "r+b" and world.rank == 1:
            raise OSError(errno.ENOSPC, "full")
        return opened(file, mode, *args, **options)

    with mock.patch.object(Path, "open", open_full), pytest.raises(TandemError, match="No space left"):
        write()


@pytest.mark.slow
def test_a_rank_that_cannot_write_fails_the_export_and_leaves_nothing(model_of, tmp_path):
    on_ranks(2, export_to_a_full_disk, tmp_path, str(model_of("moe")), tmp_path / "weights" / "step_1")
    assert not list((tmp_path / "weights").iterdir())


def test_an_export_that_would_not_fit_is_not_begun(model_of, tmp_path):
    write = make_learner(single_world(), model_of("llama")).policy.exporter.export(tmp_path / "export")
    with (
        mock.patch("shutil.disk_usage", return_value=mock.Mock(total=10**9, free=1000)),
        mock.patch.object(export.TensorFile, "_fill") as fill,
        pytest.raises(TandemError, match=r"No space.*GB"),
    ):
        write()
    assert not fill.called and not list(tmp_path.iterdir())


def what_is_held(world, folders, out):
    """The largest tensor that is read, and the largest that is written, as shares of its parameter."""
    from transformers import core_model_loading

    shares, assign = [], core_model_loading.set_param_for_module

    def spy(model, name, value, *args):
        shares.append(value.numel() / model.get_parameter(name).numel())
        assign(model, name, value, *args)

    with mock.patch.object(core_model_loading, "set_param_for_module", spy):
        make_learner(world, folders["moe"])
        learner = make_learner(world, folders["llama"])
        lora = make_learner(world, folders["llama"], "bfloat16", lora={"rank": 2})
        reference = make_learner(world, folders["llama"], "bfloat16", loss={"kl_weight": 0.1})
    with mock.patch.object(export, "_whole", side_effect=AssertionError):
        learner.policy.exporter.export(out)()
    update(lora), update(reference)
    model = learner.policy.model
    return {
        "share": max(shares),
        "tied": model.lm_head.weight is model.model.embed_tokens.weight,
        "lora": {(each.requires_grad, str(each.dtype)) for each in lora.policy.parameters()},
        "reference": {str(each.dtype) for each in reference._reference.policy.parameters()},
    }


@pytest.mark.slow
def test_a_rank_reads_and_writes_only_its_shard_and_frozen_weights_are_in_the_compute_type(model_of, tmp_path):
    held = on_ranks(
        2, what_is_held, tmp_path, {kind: str(model_of(kind)) for kind in ("llama", "moe")}, tmp_path / "out"
    )
    assert held["share"] < 0.55 and held["tied"] and held["reference"] == {"torch.bfloat16"}
    assert held["lora"] == {(True, "torch.float32"), (False, "torch.bfloat16")}


def replicated(world, model, folder):
    from trainer import state

    learner = make_learner(world, model, replicas=2)
    gradient = gradient_of(learner)
    learner.discard_gradient()
    updated = update(learner)
    state.Snapshot({"": learner}, folder / "state").write()
    learner.policy.exporter.export(folder / "export")()
    plain = make_learner(world, model)
    state.load({"": plain}, folder / "state")
    loaded = {name: whole(each) for name, each in plain.parameters.items()}
    return gradient, updated, loaded, next(iter(learner.parameters.values())).device_mesh.shape[:]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=exhaustive)])
def test_replicas_give_the_same_gradient_checkpoint_and_export(model_of, tmp_path, ranks):
    (gradient, norm), updated, loaded, mesh = on_ranks(ranks, replicated, tmp_path, str(model_of("moe")), tmp_path)
    expected = plain_gradient(model_of("moe"))
    torch.testing.assert_close(gradient, expected, atol=2e-6, rtol=1e-4)
    assert norm == pytest.approx(flat(expected, expected).norm().item(), rel=1e-4) and mesh == (2, ranks // 2)
    for weights in (loaded, dict(load_reference(tmp_path / "export").named_parameters())):
        torch.testing.assert_close(weights, updated, atol=0, rtol=0)


def test_replicas_must_divide_the_ranks(model_of):
    with pytest.raises(InputError, match="1 ranks cannot be divided among 2"):
        make_learner(single_world(), model_of("llama"), replicas=2)


def test_an_old_checkpoint_of_pickles_loads_in_shards(model_of, tmp_path):
    model = load_reference(model_of("qwen3"))
    model.config.save_pretrained(tmp_path / "old")
    torch.save(model.state_dict(), tmp_path / "old/pytorch_model.bin")
    learner = make_learner(single_world(), tmp_path / "old", "bfloat16")
    torch.testing.assert_close(
        {name: whole(each) for name, each in learner.parameters.items()}, dict(model.named_parameters())
    )


@pytest.mark.parametrize("targets", [[], ["q_proj"]])
def test_an_adapter_leaves_a_vision_tower_alone(targets):
    model = empty_model(AutoConfig.for_model("gemma3"), torch.float32)
    adapt(model, LoraConfig(target_modules=targets))
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert trained and all(".language_model." in name for name in trained)
