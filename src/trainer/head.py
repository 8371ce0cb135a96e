"""The output head, in chunks: no more than one chunk of logits exists at a time, forward or backward."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

CHUNK_LOGITS = 1 << 24  # 64 MB of float32


def target_logprobs(
    hidden: Tensor, head: torch.nn.Linear, predictors: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """The log-probability [P] of each target after `hidden[predictors]`, and the entropy [P] there."""
    nodes, rows = predictors.unique(return_inverse=True)
    logprobs, entropy = _ChunkedHead.apply(hidden[nodes], head.weight, head.bias, rows, targets, temperature)
    return logprobs, entropy


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, temperature: float
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk's rows, its log-probabilities [C, V], and which targets fall in it."""
    size = max(1, CHUNK_LOGITS // len(weight))
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        logits = torch.nn.functional.linear(hidden[chunk], weight, bias).float().div_(temperature)
        yield chunk, logits.log_softmax(-1), ((rows >= start) & (rows < start + size)).nonzero()[:, 0]


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        picked = hidden.new_empty(len(rows), dtype=torch.float32)
        entropy = hidden.new_empty(len(hidden), dtype=torch.float32)
        for chunk, logprobs, inside in _chunks(hidden, weight, bias, rows, temperature):
            picked[inside] = logprobs[rows[inside] - chunk.start, targets[inside]]
            entropy[chunk] = -logprobs.exp().mul_(logprobs).sum(-1)
        entropy = entropy[rows]
        ctx.save_for_backward(hidden, weight, bias, rows, targets)
        ctx.temperature = temperature
        ctx.mark_non_differentiable(entropy)
        return picked, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, rows, targets = ctx.saved_tensors
        grad = grad / ctx.temperature
        row_grad = grad.new_zeros(len(hidden)).index_add_(0, rows, grad)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for chunk, logprobs, inside in _chunks(hidden, weight, bias, rows, ctx.temperature):
            # The derivative of log p(target) by the logits is onehot(target) - p.
            logit_grad = logprobs.exp_().mul_(-row_grad[chunk, None])
            logit_grad.index_put_((rows[inside] - chunk.start, targets[inside]), grad[inside], accumulate=True)
            if bias_grad is not None:
                bias_grad += logit_grad.sum(0)
            logit_grad = logit_grad.to(weight.dtype)
            hidden_grad[chunk] = logit_grad @ weight
            if weight_grad is not None and weight.dtype == torch.float32:
                weight_grad.addmm_(logit_grad.T, hidden[chunk])
            elif weight_grad is not None:
                weight_grad += logit_grad.T @ hidden[chunk]
        return hidden_grad, weight_grad, bias_grad, None, None, None
