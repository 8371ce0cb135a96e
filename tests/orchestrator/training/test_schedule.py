import pytest

from orchestrator.training.schedule import last_step, learning_rate
from shared.config import OptimConfig
from tests.orchestrator.buffer.test_buffer import make_buffer, make_config


@pytest.mark.parametrize(
    ("decay", "after_warmup"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.8, 0.6, 0.4]), ("cosine", [1, 0.882843, 0.6, 0.317157])],
)
def test_warm_up_then_decay(decay, after_warmup):
    optim = OptimConfig(lr=1, warmup_steps=2, decay=decay, min_lr_ratio=0 if decay == "constant" else 0.2)
    rates = [learning_rate(optim, step, 6) for step in range(1, 7)]
    assert rates == pytest.approx([0.5, 1, *after_warmup], abs=1e-6)


@pytest.mark.parametrize(("limits", "last"), [({}, 4), ({"epochs": 2}, 7), ({"epochs": 2, "max_steps": 5}, 5)])
def test_the_run_ends_with_the_data_or_at_max_steps(limits, last):
    config = make_config(batch=2, **limits)
    assert last_step(config, make_buffer(config, size=7).contents) == last
