"""Running a function of a test module on several ranks, each a process."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from trainer.world import STORE_VARIABLE, join_world


def on_ranks(size, function, folder, *args):
    """Returns rank 0's `function(world, *args)`."""
    scratch = Path(folder) / f"ranks-{function.__name__}-{size}"
    scratch.mkdir()
    torch.save(args, scratch / "args")
    env = {**os.environ, STORE_VARIABLE: str(scratch / "store"), "WORLD_SIZE": str(size)}
    command = [sys.executable, "-m", __name__, function.__module__, function.__name__, str(scratch)]
    root = Path(__file__).parents[2]
    ranks = [subprocess.Popen(command, env=env | {"RANK": str(rank)}, cwd=root) for rank in range(size)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    return torch.load(scratch / "result")


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


if __name__ == "__main__":
    module, name, scratch = sys.argv[1:]
    world = join_world()
    result = getattr(importlib.import_module(module), name)(world, *torch.load(f"{scratch}/args"))
    if world.rank == 0:
        torch.save(result, f"{scratch}/result")
    world.sum({"done": 1})
    os._exit(0)
