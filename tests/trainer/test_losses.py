import pytest
import torch

from shared.config import LossConfig
from trainer.losses import MaskedRatioLoss, Scores


def test_the_default_loss_on_a_worked_example():
    #                 plain  moved up  moved up, pushed down  moved down  rare
    p = torch.tensor([0.50, 0.80, 0.80, 0.10, 0.10])
    q = torch.tensor([0.40, 0.50, 0.50, 0.50, 0.001])
    advantages = torch.tensor([2.0, 1.0, -1.0, -1.0, 1.0])
    logprobs = p.log().requires_grad_()
    total = MaskedRatioLoss(LossConfig()).total(Scores(logprobs, q.log(), advantages, [5]))
    total.backward()
    assert logprobs.grad.tolist() == pytest.approx([-2.5, 0, 1.6, 0, -8])
    assert total.item() == pytest.approx(-8.9)
