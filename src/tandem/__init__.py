"""Tandem: asynchronous reinforcement learning for language and diffusion models. See docs/python-api.md."""

import importlib
from typing import TYPE_CHECKING, Any

from shared.errors import InputError, TandemError

if TYPE_CHECKING:
    from tandem.api import Client, Reply, Sample, connect

__all__ = ["Client", "InputError", "Reply", "Sample", "TandemError", "connect"]


def __getattr__(name: str) -> Any:
    """The commands import this package too, and should not wait for transformers."""
    if name not in __all__:
        raise AttributeError(f"module 'tandem' has no attribute {name!r}")
    return getattr(importlib.import_module("tandem.api"), name)
