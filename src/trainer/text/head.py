"""The output head, in chunks: no more than one chunk of logits exists at a time, forward or backward."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from shared.errors import InputError
from shared.modeling.fast_path import probe_tokens
from shared.runtime.logs import log
from trainer.linear import gradient_to_add_to
from trainer.products import Products

CHUNK_LOGITS = 1 << 25  # 128 MB of float32
GPU_CHUNK_FACTOR = 8  # each chunk adds to the whole head's gradient, which a GPU does no faster than it multiplies
BLOCK_LOGITS = 1 << 19  # that a CPU takes through pointwise steps together, so that they stay in its cache
_NEVER = -1e4  # a log-probability whose exponential is 0, in place of minus infinity


class LogitTransform(NamedTuple):
    """What a model does after its linear head: `cap * tanh(scale * logits / cap)`."""

    scale: float = 1.0  # as in Granite and Cohere
    cap: float | None = None  # as in Gemma 2

    def __call__(self, logits: Tensor) -> Tensor:
        """In place."""
        logits = logits if self.scale == 1 else logits.mul_(self.scale)
        if not self.cap:
            return logits
        capped = logits.div_(self.cap).tanh_()
        return capped * self.cap if capped.requires_grad else capped.mul_(self.cap)  # autograd keeps tanh's result

    def backward(self, grad: Tensor, transformed: Tensor) -> Tensor:
        """In place, in both."""
        grad = grad if self.scale == 1 else grad.mul_(self.scale)
        return grad.mul_(transformed.div_(self.cap).square_().neg_().add_(1)) if self.cap else grad


@torch.no_grad()
def find_transform(model: PreTrainedModel) -> LogitTransform | None:
    """From its config, and checked against its logits. None for a head that only the model itself can compute."""
    config, head, tokens = model.config.get_text_config(), model.get_output_embeddings(), probe_tokens(model)[None]
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    transform = LogitTransform(scale, getattr(config, "final_logit_softcapping", None))
    outputs = []
    with model.base_model.register_forward_hook(lambda _, inputs, output: outputs.append(output)):
        own = model(input_ids=tokens, use_cache=False).logits[0].float()
    output = outputs[0] if outputs else model.base_model(input_ids=tokens, use_cache=False)  # some call a part of it

    def is_own(logits: Tensor) -> bool:
        tolerance = 1e-6 if model.dtype == torch.float32 else 1e-2
        return logits.shape == own.shape and bool((logits.float() - own).norm() <= tolerance * own.norm())

    hidden = output.last_hidden_state[0]
    if isinstance(head, torch.nn.Linear) and head.in_features == hidden.shape[1] and is_own(transform(head(hidden))):
        return transform
    if not is_own(_own_logits(model, output, hidden)):
        raise InputError(f"model.name: the logits of a {type(model).__name__} do not follow from its last hidden state")
    return None


def rows_in_a_chunk(vocab_size: int, *, on_gpu: bool) -> int:
    return max(1, CHUNK_LOGITS * (GPU_CHUNK_FACTOR if on_gpu else 1) // vocab_size)


def own_head_logprobs(
    model: PreTrainedModel, output: Any, predictors: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Like `target_logprobs`, for any head, from the `output` of the model's body."""

    def score(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = (_own_logits(model, output, hidden).float() / temperature).log_softmax(-1)
        return logprobs.gather(1, targets[:, None])[:, 0], entropy_of(logprobs)

    hidden = output.last_hidden_state[0]
    size = rows_in_a_chunk(model.config.get_text_config().vocab_size, on_gpu=hidden.is_cuda)
    chunks = zip(hidden[predictors.to(hidden.device)].split(size), targets.to(hidden.device).split(size), strict=True)
    logprobs, entropy = zip(*(checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
    return torch.cat(logprobs), torch.cat(entropy)


def logits_of_tokens(
    model: PreTrainedModel, output: Any, transform: LogitTransform | None, hidden: Tensor, tokens: Tensor
) -> Tensor:
    """Those of `tokens` [rows, n], after hidden states [rows, size] from the `output` of the model's body."""
    if transform is None:
        return _own_logits(model, output, hidden).gather(1, tokens)
    head: Any = model.get_output_embeddings()
    return transform(torch.nn.functional.linear(hidden, head.weight, head.bias).gather(1, tokens))


def entropy_of(logprobs: Tensor) -> Tensor:
    finite = logprobs.clamp(min=_NEVER)
    return -(finite.exp() * finite).sum(-1)


def _own_logits(model: PreTrainedModel, output: Any, hidden: Tensor) -> Tensor:
    """The model's forward, with its body made to give these hidden states [rows, size]."""
    output, body = copy.copy(output), model.base_model
    output["last_hidden_state"] = hidden[None]
    body.forward = lambda *_, **__: output
    try:
        logits: Tensor = model(input_ids=hidden.new_zeros(1, len(hidden), dtype=torch.long), use_cache=False).logits[0]
    finally:
        del body.forward
    return logits


class _Targets(NamedTuple):
    """P targets, which follow R rows of hidden states."""

    rows: Tensor  # [P]
    tokens: Tensor  # [P]
    pairs: Tensor  # [P], equal where both of the above are
    chunks: list[tuple[slice, Tensor]]  # each chunk's rows, and which targets fall in it


def target_logprobs(
    hidden: Tensor,
    head: torch.nn.Linear,
    predictors: Tensor,
    targets: Tensor,
    temperature: float,
    transform: LogitTransform | None = None,
    products: Products | None = None,
    *,
    fuse: bool = False,
) -> tuple[Tensor, Tensor]:
    """The log-probability [P] of each target after `hidden[predictors]`, and the entropy [P] there.

    `predictors` and `targets` are in host memory, so that sorting them out takes no wait for the device.
    """
    nodes, rows = predictors.unique(return_inverse=True)
    pairs = (rows * head.out_features + targets).unique(return_inverse=True)[1]
    size, device = rows_in_a_chunk(head.out_features, on_gpu=hidden.is_cuda), hidden.device
    inside = rows.argsort(stable=True).to(device).split((rows // size).bincount().tolist())
    chunks = [(slice(index * size, (index + 1) * size), each) for index, each in enumerate(inside)]
    plan = _Targets(rows.to(device), targets.to(device), pairs.to(device), chunks)
    settings = temperature, transform or LogitTransform(), products or Products(), fuse
    logprobs, entropy = _ChunkedHead.apply(hidden[nodes.to(device)], head.weight, head.bias, plan, *settings)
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


def _blocks(*tensors: Tensor, fuse: bool) -> Iterator[tuple[Tensor, ...]]:
    """Runs of the rows of logits, each with those of the tensors that follow."""
    num_rows, vocab_size = tensors[0].shape
    size = num_rows if fuse or not tensors[0].is_cpu else max(1, BLOCK_LOGITS // vocab_size)
    return zip(*(each.split(size) for each in tensors), strict=True)


@functools.cache
def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    current = torch.compile(function, dynamic=True)

    def call(*args: Any) -> Any:
        nonlocal current
        try:
            return current(*args)
        except torch._dynamo.exc.TorchDynamoException as error:
            log.warning(f"The output head runs uncompiled from here on, which is exact but slower: {str(error)[:500]}")
            current = function
            return function(*args)

    return call


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        plan: _Targets,
        temperature: float,
        transform: LogitTransform,
        products: Products,
        fuse: bool,
    ) -> tuple[Tensor, Tensor]:
        rows, targets, _, chunks = plan
        picked = hidden.new_empty(len(rows), dtype=torch.float32)
        peak, log_total, entropy = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        normalise = _fused(_normalise) if fuse else _normalise
        for chunk, inside in chunks:
            logits = transform(products.linear(hidden[chunk], weight, bias))
            for block, *results in _blocks(logits, peak[chunk], log_total[chunk], entropy[chunk], fuse=fuse):
                for result, found in zip(results, normalise(block, temperature), strict=True):
                    result.copy_(found)
            picked[inside] = logits[rows[inside] - chunk.start, targets[inside]].float()
        ctx.save_for_backward(hidden, weight, bias, peak, log_total, entropy)
        ctx.plan, ctx.temperature, ctx.transform, ctx.products, ctx.fuse = plan, temperature, transform, products, fuse
        ctx.last_logits = logits  # these need not be computed again
        ctx.set_materialize_grads(False)  # the entropy's gradient costs nothing unless a loss uses it
        return (picked - peak[rows]) / temperature - log_total[rows], entropy[rows]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, peak, log_total, entropy = ctx.saved_tensors
        rows, targets, pair, chunks = ctx.plan
        grad = peak.new_zeros(len(rows)) if grad is None else grad / ctx.temperature
        if entropy_grad is not None:
            entropy_grad = torch.zeros_like(peak).index_add_(0, rows, entropy_grad) / ctx.temperature
        # The derivative of log p(target) by the logits is onehot(target) - p.
        factor = -grad.new_zeros(len(hidden)).index_add_(0, rows, grad) / log_total.exp()
        # Where p is near 1 the two terms nearly cancel, so the targets' entries are summed in float32.
        onehot = torch.zeros_like(grad).index_add_(0, pair, grad)[pair]
        softmax = _fused(_scaled_softmax) if ctx.fuse else _scaled_softmax
        hidden_grad = torch.empty_like(hidden)
        # Adding to the gradient of earlier passes in place saves a second table of the vocabulary's size.
        pending = gradient_to_add_to(weight)
        weight_grad: Tensor | None = pending
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for chunk, inside in reversed(chunks):
            logits, ctx.last_logits = ctx.last_logits, None
            if logits is None:
                logits = ctx.transform(ctx.products.linear(hidden[chunk], weight, bias))
            row, places = rows[inside], (rows[inside] - chunk.start, targets[inside])
            exact = ((logits[places] - peak[row]) / ctx.temperature).exp() * factor[row] + onehot[inside]
            if logits.is_cpu and entropy_grad is None and not ctx.transform.cap:  # nothing else reads the logits
                for block, peaks, factors in _blocks(logits, peak[chunk], factor[chunk], fuse=ctx.fuse):
                    block.copy_(softmax(block, peaks, factors, ctx.temperature))
                logit_grad = logits
            else:
                logit_grad = softmax(logits, peak[chunk], factor[chunk], ctx.temperature)
            logit_grad[places] = exact.to(logit_grad.dtype)
            if entropy_grad is not None:  # the derivative of the entropy H by the logits is -p * (log p + H)
                logp = (logits - peak[chunk, None]).div_(ctx.temperature).sub_(log_total[chunk, None]).clamp_(_NEVER)
                logit_grad -= logp.exp().mul_(logp.add_(entropy[chunk, None])).mul_(entropy_grad[chunk, None])
            logit_grad = ctx.transform.backward(logit_grad, logits)
            if bias_grad is not None:
                bias_grad += logit_grad.sum(0)
            hidden_grad[chunk] = ctx.products.multiply(logit_grad, weight)
            if ctx.needs_input_grad[1] and weight_grad is None:
                weight_grad = ctx.products.multiply(logit_grad.T, hidden[chunk]).float()
            elif ctx.needs_input_grad[1]:
                ctx.products.add_to(weight_grad, logit_grad.T, hidden[chunk])
        return hidden_grad, weight_grad if pending is None else None, bias_grad, None, None, None, None, None
