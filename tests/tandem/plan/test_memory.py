"""The estimate of memory. scripts/bench_memory.py compares it with a measured step."""

import re
from argparse import Namespace
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from shared.config.cli import parse
from shared.errors import InputError
from tandem import __main__ as commands
from tandem.plan.memory import MemoryPlan
from tests.support.models import ARCHITECTURES, make_config_only
from tests.support.vision import load_whole
from trainer.text import memory
from trainer.text.memory import Footprint

CONFIGS = Path(__file__).parents[3] / "configs"


@pytest.fixture(scope="module", autouse=True)
def count_each_model_once():
    """It takes seconds for a large one, and most plans here differ only in other settings."""

    def saved(model):
        parameters = tuple(
            (name, each.shape, each.dtype, each.requires_grad) for name, each in model.named_parameters()
        )
        if (key := (model.config.to_json_string(), parameters)) not in known:
            known[key] = count(model)
        return known[key]

    known, count = {}, memory._saved
    with mock.patch.object(memory, "_saved", saved):
        yield


def plan_for(tmp_path, name, flags=""):
    return MemoryPlan(parse([f"--model.name={make_config_only(tmp_path / 'model', name)}", *flags.split()], {}))


def fits(plan):
    """Trainer and server."""
    return "".join(plan.lines()).count("It fits") == 2


@pytest.mark.parametrize(("recipe", "billions"), [("t4", 0.6), ("h100", 8.2), ("node", 8.2), ("cluster", 30.5)])
def test_each_recipe_fits(tmp_path, recipe, billions):
    files = f"@{CONFIGS}/gsm8k.toml @{CONFIGS}/gpu/{recipe}.toml"
    plan = plan_for(tmp_path, parse(files.split(), {}).model.name, files)
    assert fits(plan)
    assert plan.footprint.total.whole / 1e9 == pytest.approx(billions, rel=0.03)


def test_the_defaults_give_way_as_the_model_grows_and_the_users_keys_stay(tmp_path):
    flags = "--plan.gpus 16 --trainer.ranks 8"
    names = ("Qwen/Qwen3-0.6B", "Qwen/Qwen3-8B")
    assert [tuple(plan_for(tmp_path, name, flags).settings) for name in names] == [(8192, False), (4096, False)]
    plan = plan_for(tmp_path, "Qwen/Qwen3-8B", f"{flags} --trainer.micro-batch-tokens 16384")
    assert tuple(plan.settings) == (16384, True) and fits(plan)
    assert plan.trainer["weights"] + plan.trainer["gradients"] + plan.trainer["optimizer"] == pytest.approx(
        16 * 8.19e9 / 8, rel=0.01
    )


@pytest.mark.parametrize(
    ("name", "flags", "advice"),
    [
        ("Qwen/Qwen3-32B", "--trainer.ranks 4 --plan.gpus 8", r"trainer.ranks = 16 and plan.gpus = 20.*\[model.lora\]"),
        (
            "Qwen/Qwen3-8B",
            "--plan.gpus 8 --trainer.micro-batch-tokens 8192 --trainer.activation-checkpointing false",
            "leave trainer.micro",
        ),
        ("Qwen/Qwen3-8B", "--trainer.ranks 8 --trainer.replicas 8 --plan.gpus 16", "trainer.replicas = 1"),
        (
            "Qwen/Qwen3-32B",
            "--trainer.ranks 64 --plan.gpus 128 --plan.gpu-memory-gb 40",
            "inference.tensor_parallel = 2",
        ),
    ],
)
def test_what_does_not_fit_comes_with_a_change_that_would(tmp_path, name, flags, advice):
    plan = plan_for(tmp_path, name, flags)
    text = "\n".join(plan.lines())
    assert not fits(plan) and re.search(advice, text), text
    for change in re.findall(r"set ([\w.]+ = \d+(?: and [\w.]+ = \d+)?)", text, re.IGNORECASE):
        assert fits(plan_for(tmp_path, name, f"{flags} --{change.replace(' and ', ' --').replace(' = ', ' ')}"))


def test_without_flex_attention_the_defaults_leave_room_for_the_tiles(tmp_path):
    flags = "--plan.gpus 16 --model.seq-len 16384"
    plans = [plan_for(tmp_path, "Qwen/Qwen3-0.6B", f"{flags} {more}") for more in ("", "--trainer.compile false")]
    assert [plan.settings.recompute for plan in plans] == [False, True] and all(fits(plan) for plan in plans)


def test_experts_that_the_ranks_do_not_divide_count_as_the_first_rank_holds_them(tmp_path):
    plan = plan_for(tmp_path, "Qwen/Qwen3-30B-A3B", "--trainer.ranks 48")
    assert plan.trainer["gradients"] == pytest.approx(4 * (29e9 * 3 / 128 + 1.54e9 / 48), rel=0.01)
    assert "whole model, in 114 GiB of host memory" in "".join(plan.lines())


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--inference.tensor-parallel 3", "must divide the 16"), ("--model.lora.rank 8 --model.dtype float32", "float32")],
)
def test_what_a_run_would_refuse_is_refused(tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        plan_for(tmp_path, "Qwen/Qwen3-0.6B", flags)


def test_a_model_that_is_no_causal_one_is_named(tmp_path):
    AutoConfig.for_model("t5").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="no causal language model of the type t5"):
        MemoryPlan(parse([f"--model.name={tmp_path}"], {}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [kind for kind in ARCHITECTURES if kind != "recurrent"])
def test_what_a_pass_keeps_is_counted_for_each_family(model_of, kind, dtype):
    saved = Footprint.of(parse([f"--model.name={model_of(kind)}"], {}), dtype).saved
    typical = (0, 26 * 32 * dtype.itemsize)
    assert len(saved) == 2 and typical not in saved and all(10 < each / 32 / dtype.itemsize < 200 for _, each in saved)


def test_speed_is_planned_also_for_a_model_that_is_out_of_reach(capsys):
    flags = "--plan.median-length 9 --plan.rollout-speed 9 --plan.server-speed 99 --plan.step-seconds 1 --plan.steps 2"
    commands.plan(Namespace(config=parse(["--model.name=/no/such/model", *flags.split()], {})))
    lines = capsys.readouterr().out.splitlines()
    assert "no estimate of memory" in lines[0] and any("s/step" in line for line in lines)
    with pytest.raises(InputError, match="does not exist"):
        commands.plan(Namespace(config=parse(["--model.name=/no/such/model"], {})))


def test_divided_contexts_and_experts_take_less(tmp_path):
    flags = "--plan.gpus 40 --trainer.ranks 32 --model.seq-len 40960 --trainer.activation-checkpointing true"
    keys = ("", "--trainer.context-parallel 4", "--trainer.expert-parallel 8")
    whole, context, experts = (plan_for(tmp_path, "Qwen/Qwen3-30B-A3B", f"{flags} {each}").trainer for each in keys)
    assert 0.25 < context["activations"] / whole["activations"] < 0.5 and context["weights"] == whole["weights"]
    of_a_layer = 128 * 3 * 2048 * 768  # two layers are gathered in 2 bytes, and one has a gradient in 2 and in 4
    assert whole["gathered weights"] - experts["gathered weights"] == pytest.approx(10 * of_a_layer * 7 / 8)


def test_a_context_that_is_too_long_for_a_rank_gets_the_advice_to_divide_it(tmp_path):
    plan = plan_for(
        tmp_path, "Qwen/Qwen3-8B", "--plan.gpus 16 --trainer.ranks 8 --model.seq-len 40960 --plan.gpu-memory-gb 40"
    )
    assert "set trainer.context_parallel = 2" in "".join(plan.lines())


def test_a_teacher_is_counted_and_takes_from_the_only_gpu(tmp_path):
    teacher = f"--teacher.name {make_config_only(tmp_path / 'teacher', 'Qwen/Qwen3-8B')}"
    flags = "--plan.gpu-memory-gb 30 --plan.gpus"
    plans = [plan_for(tmp_path, "Qwen/Qwen3-0.6B", f"{flags} {each}") for each in (1, f"1 {teacher}", f"3 {teacher}")]
    alone, sharing, apart = plans
    assert apart.settings == alone.settings != sharing.settings
    assert "of the teacher: 17.0 GiB (weights 15.3," in "".join(apart.lines())


def test_a_tower_is_counted_on_each_rank_and_server(vlm_of):
    plan = MemoryPlan(parse([f"--model.name={vlm_of('qwen2_vl')}", "--plan.gpus=0"], {}))
    whole = load_whole(vlm_of("qwen2_vl"))
    assert plan.trainer["vision tower"] == sum(each.nbytes for each in whole.model.visual.parameters())
    assert plan.server(1)["weights"] == sum(each.nbytes for each in whole.parameters())


def test_an_adapter_of_experts_keeps_a_merged_copy_of_them_unless_blocks_are_recomputed(tmp_path, caplog):
    flags = "--plan.gpus 16 --trainer.ranks 8 --model.lora.rank 16"
    kept = f"{flags} --trainer.activation-checkpointing false --trainer.micro-batch-tokens 2048"
    copy, targets = 48 * 128 * 3 * 2048 * 768 * 2, ('["q_proj","gate_proj","up_proj","down_proj"]', '["q_proj"]')
    for shares in (1, 8):
        keys = (f"{kept} --trainer.expert-parallel {shares} --model.lora.target-modules {each}" for each in targets)
        adapted, plain = (plan_for(tmp_path, "Qwen/Qwen3-30B-A3B", each).trainer["activations"] for each in keys)
        inputs = 48 * 2048 * 8 * (2048 + 768) * 2  # of the experts, which only a gradient for their weights needs
        assert adapted - plain == pytest.approx(copy / shares + inputs, rel=0.02)
    assert plan_for(tmp_path, "Qwen/Qwen3-30B-A3B", flags).settings.recompute and "typical" not in caplog.text
