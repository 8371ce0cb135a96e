"""Tandem: asynchronous reinforcement learning for language and diffusion models. See docs/python-api.md."""

import importlib
from typing import TYPE_CHECKING, Any

from shared.errors import InputError, TandemError

if TYPE_CHECKING:
    from tandem.api import Client, Reply, Sample, connect
    from tandem.training import Run, train

__all__ = ["Client", "InputError", "Reply", "Run", "Sample", "TandemError", "connect", "train"]


def __getattr__(name: str) -> Any:
    """The commands import this package too, and should not wait for transformers."""
    if name not in __all__:
        raise AttributeError(f"module 'tandem' has no attribute {name!r}")
    return getattr(importlib.import_module("tandem.training" if name in ("Run", "train") else "tandem.api"), name)


def __dir__() -> list[str]:
    return __all__
