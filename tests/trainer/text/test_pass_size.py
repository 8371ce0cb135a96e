"""The size of a pass on a CPU, for a model of a real shape that takes no memory."""

import pytest
import torch

from shared.config.cli import parse
from shared.modeling.architecture import load_architecture
from shared.modeling.loading import empty_model
from shared.rpc.samples import Sample
from tandem.plan import memory as plan
from tests.support.models import make_config_only
from tests.support.threads import single_world
from tests.trainer.test_gradients import make_learner
from trainer.text import pass_size
from trainer.text.memory import GIB


@pytest.fixture
def sized(tmp_path, monkeypatch):
    """Gives the arguments for a trainer on a machine of that size."""
    name = make_config_only(tmp_path / "model", "Qwen/Qwen3-0.6B")

    def sized(gib, flags=""):
        for module in (pass_size, plan):
            monkeypatch.setattr(module, "host_memory", lambda: gib * GIB)
        shape = "--model.seq-len=512 --model.overrides.num_hidden_layers=8 --plan.gpus=0"
        config = parse([f"--model.name={name}", *f"{shape} {flags}".split()], {})
        return empty_model(load_architecture(config.model), torch.float32), config, single_world()

    return sized


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gib", "flags", "expected"),
    [
        (64, "", (2048, False)),
        (12, "", (1024, False)),
        (4, "", (512, True)),
        (4, "--deterministic", (2048, False)),
        (4, "--trainer.micro-batch-tokens=4096 --trainer.activation-checkpointing=false", (4096, False)),
    ],
)
def test_a_smaller_machine_gets_smaller_passes_as_the_plan_says(sized, caplog, gib, flags, expected):
    model, config, world = sized(gib, flags)
    assert pass_size.settings_for(model, config, world, uses_flex=False) == expected
    assert any(record.levelname == "WARNING" for record in caplog.records) == (gib == 4)
    assert (own := plan.MemoryPlan(config)).settings == expected
    assert ("may not fit" in "".join(own.lines())) == (gib == 4)


def test_short_rollouts_get_short_passes_unless_the_size_is_set_or_the_run_deterministic(sized, monkeypatch):
    def tokens(length, flags=""):
        samples = [Sample.of([1] * each, [1]) for each in (2, length)]
        return pass_size.shortened(2048, pass_size.enough_tokens(*sized(64, flags)), samples)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert [tokens(length) for length in (10, 200, 500)] == [512, 1200, 2048]
    assert tokens(10, "--deterministic") == tokens(10, "--trainer.micro-batch-tokens=2048") == 2048


@pytest.mark.parametrize(("room", "num_passes"), [(0, 2), (100, 1)])
def test_a_batch_goes_in_one_pass_if_it_fits_where_the_gradient_will_be(model_of, monkeypatch, room, num_passes):
    monkeypatch.setattr(pass_size, "enough_tokens", lambda *_: 1)
    monkeypatch.setattr(pass_size, "room_before_gradient", lambda _: room)
    policy = make_learner(single_world(), model_of("llama")).policy
    samples = [Sample.of([first] * 10, [9]) for first in range(3, 13)]  # a shortened pass holds six
    assert len(policy.pack(samples)) == num_passes


def test_that_room_is_gone_once_there_is_a_gradient(sized):
    model, *_ = sized(64)
    assert pass_size.room_before_gradient(model) > 0
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.grad = torch.empty_like(weight)
    assert pass_size.room_before_gradient(model) == 0
