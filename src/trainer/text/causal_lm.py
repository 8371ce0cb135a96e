"""A causal language model as a policy: a prefix tree in, its targets' log-probabilities out."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from transformers import PreTrainedModel

from shared.config import Config
from shared.modeling.architecture import load_architecture
from shared.modeling.attention import TreeAttention, attention_modules, tiles_of, use_tree_attention
from shared.modeling.loading import attention_shape, compute_dtype, load_model
from shared.rpc.samples import Sample, fault_in_tokens
from shared.runtime.logs import log
from trainer.parallelize import parallelize
from trainer.policy import Actions, Policy
from trainer.text.export import Exporter
from trainer.text.flex import BLOCK, FlexTreeAttention, fault_of_flex
from trainer.text.head import target_logprobs
from trainer.text.packing import Tree, pack, padded, split
from trainer.world import World


class CausalLM(Policy):
    """The root unit holds embedding, final norm and head, so that the head's chunks run inside its forward."""

    def __init__(self, model: PreTrainedModel, config: Config, world: World) -> None:
        super().__init__()
        self.model = model
        self.blocks = [each for each in model.modules() if type(each).__name__ in (model._no_split_modules or ())]
        self._config, self._world = config, world
        self.micro_batch_tokens = config.trainer.micro_batch_tokens or (8192 if world.device.type == "cuda" else 2048)
        self._text_config = model.config.get_text_config()
        reason = use_tree_attention(model)
        self.can_pack = reason is None
        self.uses_flex = self.is_compiled = False
        self._windows = {module.tree_window for module in attention_modules(model)}
        if reason:
            log.warning(f"This model trains one rollout at a time, which is exact but slower: {reason}")

    @classmethod
    def load(cls, config: Config, world: World, *, is_frozen: bool = False) -> Self:
        policy = cls(load_model(config.model.name, load_architecture(config.model), torch.float32), config, world)
        if is_frozen:
            policy.requires_grad_(False)
        if config.model.lora:
            from trainer.lora import add_adapter, linear_layers  # peft takes a second to import

            model, head = policy.model, policy.model.get_output_embeddings()
            inner = [name for name in linear_layers(model) if model.get_submodule(name) is not head]
            add_adapter(model, config.model.lora, config.seed, inner, "all-linear", "CAUSAL_LM")
        if policy.can_pack and world.device.type == "cuda" and config.trainer.compile is not False:
            policy._try_flex()
        policy.is_compiled = policy.uses_flex if config.trainer.compile is None else config.trainer.compile
        parallelize(policy, config, world, compile=policy.is_compiled)
        return policy

    def limits(self) -> dict[str, float]:
        return {"vocab_size": self._text_config.vocab_size}

    def fault_in(self, sample: Sample) -> str | None:
        return fault_in_tokens(sample, self._config.model.seq_len, self._text_config.vocab_size)

    def pack(self, samples: list[Sample]) -> list[Tree]:
        max_tokens = self.micro_batch_tokens if self.can_pack else 0
        share = self._config.trainer.packing == "tree" and self.can_pack
        # A block has about 12 h^2 weights, and attention takes 2 h multiplications for each key.
        even_depth = 6 * self._text_config.hidden_size
        batches = split(samples, max_tokens, self._world.size, share_prefixes=share, even_depth=even_depth)
        return [pack(batch, share_prefixes=share) for batch in batches[self._world.rank :: self._world.size]]

    def forward(self, batch: Tree, temperature: float) -> Actions:
        tree = padded(batch, BLOCK) if self.uses_flex else batch
        tokens, depths, subtree_end, predictors, targets = (
            torch.from_numpy(array).to(self._world.device)
            for array in (tree.tokens, tree.depths, tree.subtree_end, tree.predictors, tree.targets)
        )
        if not self.can_pack:
            logits = self.model(input_ids=tokens[None], use_cache=False).logits[0, predictors]
            logprobs = (logits.float() / temperature).log_softmax(-1)
            entropy = torch.special.entr(logprobs.detach().exp()).sum(-1)
            return Actions(logprobs.gather(1, targets[:, None])[:, 0], entropy)
        attention = (
            FlexTreeAttention(depths, subtree_end, self._windows)
            if self.uses_flex
            else TreeAttention(tiles_of(depths, subtree_end))
        )
        output = self.model.base_model(
            input_ids=tokens[None], position_ids=depths[None], use_cache=False, tree=attention
        )
        head = self.model.get_output_embeddings()
        hidden = output.last_hidden_state[0]
        return Actions(*target_logprobs(hidden, head, predictors, targets, temperature, fuse=self.is_compiled))

    def export(self, path: Path) -> Callable[[], None]:
        return self._exporter.gather(path)

    def merge_adapter(self, adapter: Path) -> None:
        self._exporter.merge(adapter)

    @cached_property
    def _exporter(self) -> Exporter:
        return Exporter(self.model, self._config.model, self._world)

    def _try_flex(self) -> None:
        dtype = compute_dtype(self._config.model, self._world.device)
        fault = fault_of_flex(attention_modules(self.model)[0], attention_shape(self.model), dtype, self._world.device)
        self.uses_flex = fault is None
        if fault:
            log.warning(f"Attention runs in SDPA tiles, which is exact but slower, since FlexAttention fails: {fault}")
