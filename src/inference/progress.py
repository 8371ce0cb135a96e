"""Showing that the engine is at work, since one of its steps can take minutes on a CPU."""

from torch import nn


class LayerCounter:
    """Counts the passes through a model's repeated layers."""

    def __init__(self) -> None:
        self.count = 0

    def watch(self, model: nn.Module) -> None:
        for layers in model.modules():
            for layer in layers.children() if isinstance(layers, nn.ModuleList) else ():  # a list may hold None
                layer.register_forward_hook(self._add)

    def _add(self, *_: object) -> None:
        self.count += 1
