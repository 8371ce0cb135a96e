"""Float32 matrix products in oneDNN, where torch would call MKL. On an AMD core, only oneDNN uses AVX-512."""

import os

import torch
from torch import Tensor

IS_AVAILABLE = hasattr(torch.ops.mkldnn, "_linear_pointwise")
NUM_KERNELS = 32  # enough for the sizes of one pass, forward and backward


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. It repacks `right`, and first copies `left` unless that is contiguous."""
    if not (right.is_contiguous() or right.T.is_contiguous()):  # only a kernel a thousand times slower takes gaps
        right = right.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return result


def keep_few_kernels() -> None:
    """Each size gets a kernel of 0.6 MB, and two caches would keep 1,024 of them.

    Call before any model runs. The caches get their sizes at oneDNN's first use, which can be a GELU or a convolution.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(NUM_KERNELS))
