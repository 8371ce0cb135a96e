"""How many tokens a pass has, and whether it recomputes. All ranks must cut a batch alike, so all call these."""

from dataclasses import replace

import torch
from transformers import PreTrainedModel

from shared.config import Config
from shared.modeling.loading import blocks_of, compute_dtype
from shared.rpc.samples import Sample
from shared.runtime.host_memory import host_memory
from shared.runtime.logs import log
from shared.runtime.placement import visible_gpus, weakest_gpu
from trainer.text import memory
from trainer.text.memory import CPU_RUNTIME, CPU_SETTINGS, GIB, TYPICAL_KEPT, Footprint, PassSettings
from trainer.world import World

TOKENS_FOR_A_THREAD = 256  # a CPU's products get no faster with more rows
MIN_SAMPLES = 6  # in a shortened pass, since each pass computes a prefix that they share once more
LEAN_SHARE = 0.7  # of its activations that a block keeps, if it computes pointwise results again


def settings_for(model: PreTrainedModel, config: Config, world: World, *, uses_flex: bool) -> PassSettings:
    """From the size of the memory, and never from what happens to be free."""
    on_gpu = world.device.type != "cpu"
    available: float = world.min(
        torch.cuda.get_device_properties(world.device).total_memory if on_gpu else host_memory()
    )
    if not on_gpu and _is_ample(available / world.num_local, model, config):
        return memory.with_config(config, CPU_SETTINGS[0])
    footprint = Footprint.of(config, compute_dtype(config.model, world.device))
    footprint = replace(footprint, uses_flex=bool(world.min(int(uses_flex))))
    if not on_gpu:
        available = footprint.share_of_host(available, world.num_local)
    elif gpu := weakest_gpu():
        available -= memory.taken_by_served_models(config, len(visible_gpus()), gpu.capability)
    num_shards = world.size // config.trainer.replicas
    settings = footprint.fit(num_shards, available, on_gpu=on_gpu)
    needed = sum(footprint.parts(settings, num_shards, on_gpu=on_gpu).values())
    say = log.info if footprint.fits(settings, num_shards, available, on_gpu=on_gpu) else log.warning
    say(
        f"A pass has {settings.tokens} tokens, {'with' if settings.recompute else 'without'} activation checkpointing, "
        f"in about {needed / GIB:.1f} of {available / GIB:.1f} GiB. `tandem plan` has the details."
    )
    return settings


def enough_tokens(model: PreTrainedModel, config: Config, world: World) -> int | None:
    """Past these, a pass on a CPU would only take more memory. None where passes are to stay as long as they may be."""
    is_fixed = config.trainer.micro_batch_tokens or config.deterministic
    is_small = _typical_activations(model, CPU_SETTINGS[0].tokens) < CPU_RUNTIME
    if world.device.type != "cpu" or world.size > 1 or is_fixed or is_small:  # ranks gather the weights for each pass
        return None
    return TOKENS_FOR_A_THREAD * torch.get_num_threads()


def shortened(max_tokens: int, enough: int | None, samples: list[Sample]) -> int:
    if enough is None:
        return max_tokens
    return min(max_tokens, max([enough, *(MIN_SAMPLES * len(sample.tokens) for sample in samples)]))


def room_before_gradient(model: PreTrainedModel) -> int:
    """The tokens that fit where the blocks' gradient will be. A step's first backward pass frees them as it goes.

    The head's gradient comes before any are freed, so it gives no room.
    """
    trained = [each for block in blocks_of(model) for each in block.parameters() if each.requires_grad]
    if any(each.grad is not None for each in trained):
        return 0
    return int(sum(each.nbytes for each in trained) / (LEAN_SHARE * _typical_activations(model, 1)))


def _is_ample(available: float, model: PreTrainedModel, config: Config) -> bool:
    """By a rough count with a wide margin, which saves a start the seconds of the real one."""
    tokens = max(memory.with_config(config, CPU_SETTINGS[0]).tokens, config.model.seq_len)
    of_all_processes = 32 * sum(each.numel() for each in model.parameters()) + 3 * CPU_RUNTIME
    return not config.served_models and of_all_processes + 3 * _typical_activations(model, tokens) < available


def _typical_activations(model: PreTrainedModel, num_tokens: int) -> int:
    text = model.config.get_text_config()
    return int(4 * TYPICAL_KEPT * text.hidden_size * text.num_hidden_layers * num_tokens)
