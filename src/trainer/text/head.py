"""The output head, in chunks: no more than one chunk of logits exists at a time, forward or backward."""

import functools
from typing import Any

import torch
from torch import Tensor

CHUNK_LOGITS = 1 << 25  # 128 MB of float32
GPU_CHUNK_FACTOR = 8  # each chunk adds to the whole head's gradient, which a GPU does no faster than it multiplies


def target_logprobs(
    hidden: Tensor,
    head: torch.nn.Linear,
    predictors: Tensor,
    targets: Tensor,
    temperature: float,
    *,
    fuse: bool = False,
) -> tuple[Tensor, Tensor]:
    """The log-probability [P] of each target after `hidden[predictors]`, and the entropy [P] there."""
    nodes, rows = predictors.unique(return_inverse=True)
    logprobs, entropy = _ChunkedHead.apply(hidden[nodes], head.weight, head.bias, rows, targets, temperature, fuse)
    return logprobs, entropy


def _normalise(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's largest logit, the log of its sum of exponentials from there, and its entropy."""
    peak = logits.amax(-1, keepdim=True).float()
    shifted = (logits - peak).div_(temperature)
    weights = shifted.exp()
    total = weights.sum(-1)
    return peak[:, 0], total.log(), total.log() - weights.mul_(shifted).sum(-1) / total


def _scaled_softmax(logits: Tensor, peak: Tensor, factor: Tensor, temperature: float) -> Tensor:
    return (logits - peak[:, None]).div_(temperature).exp_().mul_(factor[:, None]).to(logits.dtype)


_fused = functools.cache(lambda function: torch.compile(function, dynamic=True))


def _chunks(hidden: Tensor, weight: Tensor, rows: Tensor) -> list[tuple[slice, Tensor]]:
    """Each chunk's rows, and which targets fall in it."""
    size = max(1, CHUNK_LOGITS * (GPU_CHUNK_FACTOR if hidden.is_cuda else 1) // len(weight))
    inside = rows.argsort(stable=True).split((rows // size).bincount().tolist())  # one wait for the device, not many
    return [(slice(index * size, (index + 1) * size), targets) for index, targets in enumerate(inside)]


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor,
        targets: Tensor,
        temperature: float,
        fuse: bool,
    ) -> tuple[Tensor, Tensor]:
        picked = hidden.new_empty(len(rows), dtype=torch.float32)
        peak, log_total, entropy = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        normalise = _fused(_normalise) if fuse else _normalise
        for chunk, inside in _chunks(hidden, weight, rows):
            logits = torch.nn.functional.linear(hidden[chunk], weight, bias)
            peak[chunk], log_total[chunk], entropy[chunk] = normalise(logits, temperature)
            picked[inside] = logits[rows[inside] - chunk.start, targets[inside]].float()
        entropy = entropy[rows]
        ctx.save_for_backward(hidden, weight, bias, rows, targets, peak, log_total)
        ctx.temperature, ctx.fuse, ctx.last_logits = temperature, fuse, logits  # these need not be computed again
        ctx.mark_non_differentiable(entropy)
        return (picked - peak[rows]) / temperature - log_total[rows], entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, rows, targets, peak, log_total = ctx.saved_tensors
        grad = grad / ctx.temperature
        # The derivative of log p(target) by the logits is onehot(target) - p.
        factor = -grad.new_zeros(len(hidden)).index_add_(0, rows, grad) / log_total.exp()
        # Where p is near 1 the two terms nearly cancel, so the targets' entries are summed in float32.
        pair = (rows * len(weight) + targets).unique(return_inverse=True)[1]
        onehot = torch.zeros_like(grad).index_add_(0, pair, grad)[pair]
        softmax = _fused(_scaled_softmax) if ctx.fuse else _scaled_softmax
        hidden_grad = torch.empty_like(hidden)
        weight_grad: Tensor | None = None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for chunk, inside in reversed(_chunks(hidden, weight, rows)):
            logits, ctx.last_logits = ctx.last_logits, None
            logits = torch.nn.functional.linear(hidden[chunk], weight, bias) if logits is None else logits
            logit_grad = softmax(logits, peak[chunk], factor[chunk], ctx.temperature)
            row, places = rows[inside], (rows[inside] - chunk.start, targets[inside])
            exact = ((logits[places] - peak[row]) / ctx.temperature).exp() * factor[row] + onehot[inside]
            logit_grad[places] = exact.to(logit_grad.dtype)
            if bias_grad is not None:
                bias_grad += logit_grad.sum(0)
            hidden_grad[chunk] = logit_grad @ weight
            if ctx.needs_input_grad[1]:
                weight_grad = _add_product(weight_grad, logit_grad.T, hidden[chunk])
        return hidden_grad, weight_grad, bias_grad, None, None, None, None


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if left.dtype == torch.float32 else total.add_(left @ right)
