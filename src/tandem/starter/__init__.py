"""`tandem init`: a working task to start from."""

import json
import os
import random
from importlib import resources
from pathlib import Path

from shared.errors import InputError

NUM_HELD_OUT = 64


def write_starter(folder: Path) -> list[str]:
    """Returns the names of the files. None is ever overwritten."""
    sums = [(a, b) for a in range(1, 31) for b in range(1, 31)]
    random.Random(0).shuffle(sums)
    held_out = [sorted(pair) for pair in sums[:NUM_HELD_OUT]]
    sums[NUM_HELD_OUT:] = [pair for pair in sums[NUM_HELD_OUT:] if sorted(pair) not in held_out]  # nor swapped
    lines = [json.dumps({"prompt": f"What is {a} + {b}?", "answer": str(a + b)}) + "\n" for a, b in sums]
    files = {
        name: resources.files(__package__).joinpath(name).read_text("utf-8") for name in ("config.toml", "rewards.py")
    }
    files |= {"train.jsonl": "".join(lines[NUM_HELD_OUT:]), "test.jsonl": "".join(lines[:NUM_HELD_OUT])}
    try:
        if taken := [name for name in files if os.path.lexists(folder / name)]:
            raise InputError(f"{folder} already has {', '.join(taken)}. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}") from None
    return list(files)
