"""The starting model, for a loss or an algorithm that compares with it."""

import torch

from shared.config import Config
from trainer.policy import Actions, MicroBatch, Policy
from trainer.world import World


class Reference:
    """The starting model. Under LoRA that is the policy with its adapter off, and otherwise a second copy."""

    def __init__(self, config: Config, world: World, policy: Policy) -> None:
        self.policy = policy if config.model.lora else policy.load(config, world, is_frozen=True)
        self._adapted = [module for module in self.policy.modules() if hasattr(module, "lora_A")]

    @torch.no_grad()
    def score(self, batch: MicroBatch, temperature: float) -> Actions:
        self._scale_adapter(0)  # peft's own switch also flips `requires_grad`, under FSDP's feet
        actions: Actions = self.policy(batch, temperature)
        self.policy.release()
        self._scale_adapter(1)
        return actions

    def _scale_adapter(self, scale: float) -> None:
        for layer in self._adapted:
            layer.set_scale("default", scale)  # type: ignore[operator]
