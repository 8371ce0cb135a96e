"""The trainer's step on a device that is not the CPU: meta tensors, as one of 8 ranks in a fake process group.

No number is computed. A tensor on the wrong device fails, as it would on a GPU, and so does a copy to the host that
does not block.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shared.config import Config
from shared.modeling.loading import empty_model
from shared.rpc.samples import Sample
from tests.support.marks import exhaustive
from tests.support.models import make_config_only
from trainer import state
from trainer.learner import Learner
from trainer.world import World

pytestmark = pytest.mark.slow

aten = torch.ops.aten
TAKE_HOST_INDICES = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)


class LikeAGpu(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), options=None):
        options = options or {}
        if DTensor in types:
            return NotImplemented  # we then see the work on its local tensors
        tensors = [each for each in tree_leaves((args, options)) if isinstance(each, torch.Tensor)]
        if not any(each.is_meta for each in tensors):
            return function(*args, **options)
        if function is aten._local_scalar_dense.default:
            return True if args[0].dtype == torch.bool else 1
        if function is aten._to_copy.default and options.get("device") == torch.device("cpu"):
            assert not options.get("non_blocking"), "a copy to the host does not block"
            return torch.ones_like(args[0], device="cpu", dtype=options.get("dtype"))
        if function is not aten.copy_.default:
            checked = [args[0], *args[2:3]] if function in TAKE_HOST_INDICES else tensors
            assert all(each.is_meta or not each.ndim for each in checked), f"{function} gets a tensor on the host"
        return function(*args, **options)


def load_nothing(path, architecture, dtype, needs_head):
    """As `from_pretrained` leaves it: with its buffers on the host."""
    model = empty_model(architecture, dtype)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.ones_like(buffer, device="cpu"))
    return model


def move_to(parameters, buffers, device):
    """FSDP's own assigns to `.data`, which works between a CPU and a GPU, but not with meta."""
    for each in (each for each in parameters + buffers if not each.is_meta):
        moved = each.detach().to(device)
        torch.utils.swap_tensors(each, torch.nn.Parameter(moved) if isinstance(each, torch.nn.Parameter) else moved)


def take_steps(settings, moves, fault):
    import torch.distributed._tools.fake_collectives
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    world = World(0, 8, torch.device("meta"), None, None, None, 8)
    torch.meta = torch.cpu  # its streams and events do nothing
    patches = {
        "trainer.text.loading.load_model": load_nothing,
        "torch.cuda.get_device_properties": lambda device: SimpleNamespace(total_memory=80 << 30),
        "torch.distributed.fsdp._fully_shard._fsdp_param_group.FSDPParamGroup._validate_no_meta_params": lambda _: None,
        "torch.distributed.fsdp._fully_shard._fully_shard._get_device_from_mesh": lambda _: world.device,
        "torch.distributed.fsdp._fully_shard._fsdp_init._move_states_to_device": move_to,
        "torch.cpu.Stream.record_event": lambda _: torch.cpu.Event(),
        "torch.optim.adam._device_dtype_check_for_fused": lambda *_, **__: None,
    }
    with ExitStack() as stack:
        for name, value in patches.items():
            stack.enter_context(mock.patch(name, value))
        if fault:
            stack.enter_context(mock.patch("trainer.losses.Tensor.new_tensor", lambda _, data: torch.tensor(data)))
        stack.enter_context(LikeAGpu())
        learner = Learner(Config(**settings), world)
        rng, vocab_size = np.random.default_rng(0), learner.policy.limits()["vocab_size"]
        prompts = rng.integers(vocab_size, size=(8, 40))
        samples = [
            Sample.of([*prompt, *rng.integers(vocab_size, size=30)], range(40, 70), [-3] * 30, advantage)
            for prompt in prompts
            for advantage in (1, -1)
        ]
        for uses_flex in (False, True):  # its masks are made, though only a compiled block can use them
            learner.policy.uses_flex = uses_flex
            learner.forward_backward(samples, 0.7)
        metrics = learner.optim_step(1e-6)
        if moves:
            state.Snapshot({"": learner}, None).copy_unwritten()
            learner.place(model=False, optimizer=False)
        return learner.policy.can_pack, tuple(learner.policy.settings), metrics["update_skipped"]


def in_a_process(settings, *, moves=False, fault=False):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(take_steps, settings, moves, fault).result()


def settings_for(folder, lora=None, **trainer):
    return {"model": {"name": str(folder), "seq_len": 256, "dtype": "bfloat16", "lora": lora}, "trainer": trainer}


@pytest.mark.exhaustive
def test_an_8b_model_takes_a_step_with_the_settings_that_fit(tmp_path):
    settings = settings_for(make_config_only(tmp_path, "Qwen/Qwen3-8B"))
    assert in_a_process(settings) == (True, (4096, False), 0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"loss": {"function": "gspo", "kl_weight": 0.1}, "replicas": 2}),
        ("hybrid", {"lora": {"rank": 2}, "activation_checkpointing": True}),
        *(pytest.param(kind, {}, marks=exhaustive) for kind in ("softcap", "sinks", "moe", "own head")),
    ],
)
def test_each_family_takes_a_step_and_leaves_the_device(model_of, kind, options):
    assert in_a_process(settings_for(model_of(kind), **options), moves=True) == (True, (8192, "lora" in options), 0)


def test_a_tensor_on_the_host_is_caught(model_of):
    with pytest.raises(AssertionError, match="gets a tensor on the host"):
        in_a_process(settings_for(model_of("llama")), fault=True)
