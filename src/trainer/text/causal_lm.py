"""A causal language model as a policy: a prefix tree in, its targets' log-probabilities out."""

from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import PreTrainedModel

from shared.config import Config, ModelConfig
from shared.config.trainer import BUILT_IN_OPTIMIZERS
from shared.errors import InputError
from shared.modeling.architecture import load_architecture
from shared.modeling.attention import TreeAttention, attention_modules, tiles_of
from shared.modeling.fast_path import use_tree_attention
from shared.modeling.loading import blocks_of, compute_dtype
from shared.modeling.recurrence import recurrent_layers, segments_of
from shared.modeling.routers import check_replayable
from shared.modeling.vision.encoder import EncodedPrompt, ImageEncoder, Run, showing_images
from shared.modeling.vision.layout import FAMILIES
from shared.rpc.choices import EXPERTS
from shared.rpc.samples import Sample, fault_in_tokens, unpack_images
from shared.runtime.logs import log
from trainer.blocks import BlockRunner
from trainer.linear import ReusedGradient, take_over_linear_layers
from trainer.meshes import Meshes
from trainer.policy import Actions, Policy
from trainer.products import Products, fastest_on_this_cpu
from trainer.sharding import Shards, shard, weights_dtype
from trainer.text import memory, pass_size
from trainer.text.context import ContextShare
from trainer.text.experts import divide_experts
from trainer.text.export import Exporter
from trainer.text.flex import BLOCK, FlexTreeAttention, fault_of_flex
from trainer.text.head import (
    LogitTransform,
    find_transform,
    logits_of_tokens,
    own_head_logprobs,
    rows_in_a_chunk,
    target_logprobs,
)
from trainer.text.kept_tokens import kept_logprobs
from trainer.text.loading import adapt, check_divisible, load_shards
from trainer.text.packing import Indices, Tree, pack, padded, split
from trainer.text.replay import RoutingReplay
from trainer.world import World


class CausalLM(Policy):
    """The root unit holds embedding, final norm and head, so that the head's chunks run inside its forward."""

    runner: BlockRunner
    settings: memory.PassSettings
    _enough_tokens: int | None = None
    _head_gradient: ReusedGradient | None = None
    _products = Products()
    _needs_saved_head = True
    _context: DeviceMesh | None = None

    def __init__(self, model: PreTrainedModel, config: Config, world: World) -> None:
        super().__init__()
        self.model, self.blocks = model, blocks_of(model)
        self._config, self._world = config, world
        self.exporter = Exporter(model, config, world)
        self._text_config = model.config.get_text_config()
        self._is_recurrent = bool(recurrent_layers(model))
        self.can_pack = self.uses_flex = False
        self._replay = RoutingReplay(model) if config.trainer.routing_replay else None
        self._transform: LogitTransform | None = None
        self._windows: set[int | None] = set()
        self._takes_images = load_architecture(config.model).model_type in FAMILIES
        self._encoder = _encoder_for(
            config.model.model_dump_json(), compute_dtype(config.model, world.device), world.device, config.output_dir
        )

    @classmethod
    def load(cls, config: Config, world: World, *, is_frozen: bool = False) -> Self:
        meshes = Meshes.of(config, world)
        check_divisible(config, world.size)
        check_replayable(config)
        dtype = weights_dtype(config, world, is_frozen=is_frozen)
        model, shards = load_shards(config.model, dtype, meshes.weights, needs_head=cls._needs_saved_head)
        policy = cls(model, config, world)
        shards = policy._replace_parts(shards)
        if is_frozen:
            policy.requires_grad_(False)
        if config.model.lora:
            from trainer.lora import draw_adapter

            adapt(model, config.model.lora, config.roles_with_adapters)
            draw_adapter(model, config.seed)
        for part in policy._new_parts():
            part.requires_grad_(not is_frozen)
        experts = divide_experts(model, meshes.experts) if meshes.experts is not None else []
        shard(policy, meshes, config, world, shards, experts)
        policy._context = meshes.context
        is_float32_on_cpu = world.device.type == "cpu" and compute_dtype(config.model, world.device) == torch.float32
        if is_float32_on_cpu and not (config.trainer.compile or config.deterministic):
            policy._products = fastest_on_this_cpu()  # it bounds oneDNN's caches, so it comes before any pass
        register_fsdp_forward_method(policy, "_try_fast_path")
        with torch.no_grad():
            policy._try_fast_path()
        policy.release()
        if policy.can_pack and world.device.type == "cuda" and memory.may_compile(config):
            policy._try_flex()
        compile = policy.uses_flex if config.trainer.compile is None else config.trainer.compile
        policy.settings = pass_size.settings_for(model, config, world, uses_flex=policy.uses_flex)
        policy._enough_tokens = pass_size.enough_tokens(model, config, world)
        recompute, num_adapters = policy.settings.recompute, 1 + len(config.roles_with_adapters)
        policy.runner = BlockRunner(
            policy.blocks,
            recompute=recompute,
            compile=compile,
            num_adapters=num_adapters,
            lean=world.device.type == "cpu",
        )
        policy.runner.recomputes_if_uncompiled = policy.uses_flex and config.trainer.activation_checkpointing is None
        if is_float32_on_cpu and not compile:
            take_over_linear_layers(policy.blocks, policy._products)
        if meshes.weights is None and world.device.type == "cpu" and not (config.model.lora or is_frozen):
            policy._spare_memory_traffic()
        return policy

    def _spare_memory_traffic(self) -> None:
        """For a model that is trained whole, on one CPU rank."""
        embedding: Any = self.model.get_input_embeddings()
        head: Any = self.model.get_output_embeddings()
        if embedding.weight is head.weight:
            embedding.sparse = True  # its few rows are added to the head's gradient, where a table of zeros would be
        if self._config.trainer.optim.optimizer in BUILT_IN_OPTIMIZERS:  # a user's may keep a gradient past its step
            self._head_gradient = ReusedGradient(head.weight)

    def _replace_parts(self, shards: Shards) -> Shards:
        """For a subclass, before the model is adapted and sharded. Gives the shards that are still its own."""
        return shards

    def _new_parts(self) -> list[torch.nn.Module]:
        """Those that `_replace_parts` put in. They are trained whole, also under LoRA."""
        return []

    def limits(self) -> dict[str, float]:
        return {"vocab_size": self._text_config.vocab_size}

    def fault_in(self, sample: Sample) -> str | None:
        if sample.conditioning and not self._takes_images:
            return "has images, which this model cannot see"
        if fault := fault_in_tokens(sample, self._config.model.seq_len, self._text_config.vocab_size):
            return fault
        if self._replay:
            return self._replay.fault_in(sample)
        return "has routed experts, but trainer.routing_replay is not set" if EXPERTS in sample.choices else None

    def for_reference(self, batch: Tree) -> Tree:
        """The starting model routes for itself. It scores among the same kept tokens, so the KL starts at 0."""
        return replace(batch, experts=None)

    def pack(self, samples: list[Sample]) -> list[Tree]:
        width = self._config.trainer.context_parallel
        max_tokens, num_parts = self.settings.tokens * width if self.can_pack else 0, self._world.size // width
        share = self._config.trainer.packing == "tree" and self.can_pack
        # A block has about 12 h^2 weights, and attention takes 2 h multiplications for each key.
        even_depth = 6 * self._text_config.hidden_size
        longest = max(max_tokens, self._config.model.seq_len) if share else 0  # a pass has the memory for either
        cut = partial(split, samples, ranks=num_parts, share_prefixes=share, even_depth=even_depth, max_bundle=longest)
        batches = cut(short := pass_size.shortened(max_tokens, self._enough_tokens, samples))
        if len(batches) > 1 and short < max_tokens and (room := pass_size.room_before_gradient(self.model)):
            whole = cut(min(max_tokens, short + room))  # one pass would compute a shared prefix only once
            batches = whole if len(whole) == 1 else batches
        part, place = divmod(self._world.rank, width)
        return [replace(pack(batch, share_prefixes=share), is_copy=place > 0) for batch in batches[part::num_parts]]

    def forward(self, batch: Tree, temperature: float) -> Actions:
        if self._context is None:
            tree = padded(batch, BLOCK) if self.uses_flex else batch
            return self._run(tree, self._pattern(tree, batch.size) if self.can_pack else None, temperature)
        share = ContextShare(batch, self._context, self._world.device)
        pattern = share.with_all_keys(self._pattern(share.whole, batch.size, torch.from_numpy(share.nodes)))
        return share.joined(self._run(share.own, pattern, temperature))

    def _run(self, tree: Tree, pattern: Any, temperature: float) -> Actions:
        tokens, depths = (torch.from_numpy(each)[None].to(self._world.device) for each in (tree.tokens, tree.depths))
        options = {"position_ids": depths, "tree": pattern} if pattern else {}
        if self._replay:
            self._replay.follow(tree, self._world.device)
        with showing_images(self.model, self._image_runs(tree)):
            output = self.model.base_model(input_ids=tokens, use_cache=False, **options)
        return self._apply_head(output, tree, temperature)

    def _apply_head(self, output: Any, tree: Tree, temperature: float) -> Actions:
        """Each target is scored among its kept tokens if it has any, and otherwise among all."""
        hidden, has_kept, parts = output.last_hidden_state[0], tree.num_kept > 0, []
        if not has_kept.all():
            parts.append(self._among_all(output, tree.predictors[~has_kept], tree.targets[~has_kept], temperature))
        if has_kept.any():
            logits_of = partial(logits_of_tokens, self.model, output, self._transform)
            chunk_size = rows_in_a_chunk(self._text_config.vocab_size, on_gpu=hidden.is_cuda)
            parts.append(kept_logprobs(logits_of, hidden, tree, temperature, chunk_size))
        places = torch.from_numpy(has_kept.argsort(kind="stable").argsort()).to(hidden.device)
        return Actions(*(torch.cat(each)[places] for each in zip(*parts, strict=True)))

    def _among_all(
        self, output: Any, predictors: Indices, targets: Indices, temperature: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        wanted = torch.from_numpy(predictors), torch.from_numpy(targets), temperature
        if self._transform is None:
            return own_head_logprobs(self.model, output, *wanted)
        hidden, head = output.last_hidden_state[0], self.model.get_output_embeddings()
        if self._head_gradient:
            self._head_gradient.prepare()
        return target_logprobs(hidden, head, *wanted, self._transform, self._products, fuse=self.runner.compiles)

    def _image_runs(self, tree: Tree) -> list[Run]:
        if not any(sample.conditioning for sample in tree.samples):
            return []
        prompts: dict[tuple[bytes, bytes], EncodedPrompt] = {}
        runs: list[Run] = []
        *parts, padding = np.split(tree.depths, np.cumsum(tree.num_nodes))
        for sample, depths in zip(tree.samples, parts, strict=True):
            last_reply = sample.positions[np.diff(sample.positions, prepend=-2) != 1][-1]  # no image comes after it
            key = sample.conditioning or b"", sample.tokens[:last_reply].tobytes()
            if sample.conditioning and key not in prompts:
                prompts[key] = self._encoder.encode(sample.tokens, unpack_images(sample.conditioning))
            runs.append((prompts.get(key), depths))
        return [*runs, (None, padding)]

    def _pattern(self, tree: Tree, num_unpadded: int, asking: torch.Tensor | None = None) -> Any:
        depths, ends, device = torch.from_numpy(tree.depths), torch.from_numpy(tree.subtree_end), self._world.device
        segments = None
        if self._is_recurrent:
            segments = segments_of(depths[:num_unpadded], ends[:num_unpadded], device, tree.size)
        if self.uses_flex:
            return FlexTreeAttention(depths, ends, self._windows, device, segments, asking)
        return TreeAttention(tiles_of(depths, ends, device, asking), segments=segments)

    def _try_fast_path(self) -> None:
        """Runs the sharded model, so every rank calls it, and all come to the same end."""
        self._transform = find_transform(self.model)
        reason = use_tree_attention(self.model)
        self.can_pack = reason is None
        self._windows = {module.tree_window for module in attention_modules(self.model)}
        if reason and self._context is not None:
            family = self.model.config.model_type
            raise InputError(f"trainer.context_parallel: the type {family} cannot run as a tree, since {reason}")
        if reason:
            log.warning(f"This model trains one rollout at a time, which is exact but slower: {reason}")

    def _try_flex(self) -> None:
        fault = fault_of_flex(self.model, compute_dtype(self._config.model, self._world.device), self._world.device)
        self.uses_flex = fault is None
        if fault:
            log.warning(f"Attention runs in SDPA tiles, which is exact but slower, since FlexAttention fails: {fault}")


@lru_cache(maxsize=1)  # the reference model has the same tower
def _encoder_for(model_json: str, dtype: torch.dtype, device: torch.device, output_dir: Path) -> ImageEncoder:
    return ImageEncoder(ModelConfig.model_validate_json(model_json), dtype, device, output_dir)
