"""`Algorithm.state` in a checkpoint. An algorithm that keeps nothing has no such file."""

from pathlib import Path
from typing import Any

import msgspec

from orchestrator.algorithms.base import Algorithm

FILE = "algorithm.msgpack"


def encode(algorithm: Algorithm) -> bytes:
    """Raises TypeError for a value that is no plain data, nor one of numpy's."""

    def as_plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"a {type(value).__name__} cannot be saved")
        return value.tolist()

    saved = type(algorithm).__name__, algorithm.state
    return msgspec.msgpack.encode(saved, enc_hook=as_plain) if algorithm.state else b""


def restore(algorithm: Algorithm, checkpoint: Path) -> None:
    """What another class saved there is not for this one."""
    if (checkpoint / FILE).exists():
        name, state = msgspec.msgpack.decode((checkpoint / FILE).read_bytes())
        if name == type(algorithm).__name__:
            algorithm.state = state
