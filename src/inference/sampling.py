"""Drawing a token for each sequence from that sequence's own random stream."""

import math

import numpy as np
import torch
from torch import Tensor


def sample(
    logits: Tensor, rows: list[int], temperatures: list[float], streams: list[np.random.Generator]
) -> tuple[list[int], list[float]]:
    """A token and its log-probability for each sequence. Sequence i draws from `logits[rows[i]]`.

    Other sequences in the batch change logits in the last digits. The Gumbel-max draw is all but immune to that,
    where a cumulative sum is not. Drawing a block of the vocabulary first, and then a token in it, gives the same
    distribution with the square root of the noise.
    """
    cases = {case: index for index, case in enumerate(dict.fromkeys(zip(rows, temperatures, strict=True)))}
    case_of = torch.tensor([cases[case] for case in zip(rows, temperatures, strict=True)], device=logits.device)
    divisors = torch.tensor([temperature or 1.0 for _, temperature in cases], device=logits.device)
    logprobs = logits[[row for row, _ in cases]].float().div_(divisors[:, None]).log_softmax(-1)

    side = math.isqrt(logprobs.shape[1] - 1) + 1
    padding = (0, side * side - logprobs.shape[1])
    blocks = torch.nn.functional.pad(logprobs, padding, value=-math.inf).view(-1, side, side)
    noise = torch.from_numpy(np.stack([stream.gumbel(size=(2, side)) for stream in streams])).to(logits.device)
    block = (blocks.logsumexp(-1)[case_of] + noise[:, 0]).argmax(-1)
    tokens = block * side + (blocks[case_of, block] + noise[:, 1]).argmax(-1)
    if 0 in temperatures:
        is_greedy = torch.tensor([temperature == 0 for temperature in temperatures], device=logits.device)
        tokens = torch.where(is_greedy, logprobs.argmax(-1)[case_of], tokens)
    return tokens.tolist(), logprobs[case_of, tokens].tolist()
