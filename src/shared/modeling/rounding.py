"""Copying a merged model in bfloat16 without losing its update. As a program, it takes the model and the new folder.

A small update moves a weight by far less than the distance between two bfloat16 numbers, so rounding to the nearest
one undoes it. Rounding at random, in proportion to how far the weight has moved, keeps it on average.
"""

import shutil
import sys
from pathlib import Path

import torch
import xxhash
from safetensors.torch import load_file, save_file
from torch import Tensor

from shared.config.merged_models import ROUNDED_MARK, link_or_copy
from shared.runtime.files import publishing

_TRAINED = ("model*.safetensors", "unet/*.safetensors", "transformer/*.safetensors")


def round_model(source: Path, folder: Path) -> None:
    """The same model always gives the same files."""
    with publishing(folder) as partial:
        shutil.copytree(source, partial, copy_function=link_or_copy)
        (partial / ROUNDED_MARK).touch()
        for path in sorted(path for pattern in _TRAINED for path in partial.glob(pattern)):
            tensors, mode = load_file(path), path.stat().st_mode
            for name, tensor in tensors.items():
                if tensor.dtype == torch.float32 and tensor.ndim > 1:  # some models compute with vectors in float32
                    tensors[name] = round_at_random(tensor)
            path.unlink()  # it may be a link to the source's file
            save_file(tensors, path, {"format": "pt"})
            path.chmod(mode)


def round_at_random(tensor: Tensor) -> Tensor:
    """bfloat16 is the upper half of a float32, so noise in the lower half carries into it with just the right odds."""
    # The seed follows from the content, so that two copies of a tied weight stay equal.
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(tensor.numpy().data))
    noise = torch.randint(1 << 16, tensor.shape, generator=generator, dtype=torch.int32)
    return noise.add_(tensor.view(torch.int32)).bitwise_and_(-1 << 16).view(torch.float32).bfloat16()


if __name__ == "__main__":
    round_model(Path(sys.argv[1]), Path(sys.argv[2]))
