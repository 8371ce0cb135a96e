"""A product of a few rows with a weight matrix, in whichever form this CPU does fastest.

No form wins everywhere. With 16 rows, MKL's `F.linear` gains nothing from a second thread on an AMD core, and with
hundreds it is the best. All forms read the weights as they lie, so none costs memory or time at a reload.
"""

import time
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from shared.modeling import onednn

Form = Callable[[Tensor, Tensor], Tensor]  # from inputs [rows, in] and a weight [out, in] to [rows, out], in any layout

NUM_TRIALS = 3  # of each form. Its best counts, since the first builds a kernel and any can be interrupted.
MIN_WEIGHTS = 1 << 16  # with fewer, the call takes longer than the product


def _weight_first(inputs: Tensor, weight: Tensor) -> Tensor:
    return (weight @ inputs.T).T


def _in_onednn(inputs: Tensor, weight: Tensor) -> Tensor:
    return onednn.product(inputs, weight.T)


def _weight_first_in_onednn(inputs: Tensor, weight: Tensor) -> Tensor:
    """oneDNN repacks its second operand, which is then the small one."""
    return onednn.product(weight, inputs.T).T


FORMS: tuple[Form, ...] = (linear, _weight_first)
if onednn.IS_AVAILABLE:
    FORMS += (_in_onednn, _weight_first_in_onednn)


class FastestForm:
    """The first products of each size take turns at the forms, and all later ones use the winner.

    So it measures real work, with weights that come from memory, and computes nothing for the measurement's sake.
    """

    def __init__(self, forms: tuple[Form, ...] = FORMS, clock: Callable[[], float] = time.perf_counter) -> None:
        self._forms, self._clock = forms, clock
        self._trials: dict[object, list[float]] = defaultdict(list)  # seconds for a row
        self._winners: dict[object, Form] = {}

    def __call__(self, inputs: Tensor, weight: Tensor) -> Tensor:
        num_rows = inputs.shape[0]
        size = weight.shape, _rounded_up(num_rows), torch.get_num_threads()
        if form := self._winners.get(size):
            return form(inputs, weight)
        if weight.numel() < MIN_WEIGHTS or weight.dtype != torch.float32 or not num_rows:
            return linear(inputs, weight)
        trials, start = self._trials[size], self._clock()
        product = self._forms[len(trials) % len(self._forms)](inputs, weight).contiguous()  # as the caller will need it
        trials.append((self._clock() - start) / num_rows)
        if len(trials) == NUM_TRIALS * len(self._forms):
            self._winners[size] = self._forms[trials.index(min(trials)) % len(self._forms)]
        return product


def _rounded_up(num_rows: int) -> int:
    """To one of four sizes between two powers of two."""
    step = 1 << max(0, num_rows.bit_length() - 3)
    return -(-num_rows // step) * step
