"""Trainer and server on one device."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

from inference.text.engine import Engine
from trainer.learner import Learner

pytestmark = pytest.mark.slow

ON_POLICY = "--buffer.max-staleness 0 --trainer.optim.lr 0.01"
DEVICE = torch.device("cpu", 1)


class HostIsFloat64(TorchFunctionMode):
    """A CPU has no second memory, so a tensor that leaves DEVICE is marked by turning it into float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and args[0].is_floating_point():
            return args[0].to(torch.float32 if torch.device(args[1]) == DEVICE else torch.float64)
        return function(*args, **kwargs or {})


def on_device(tensors):
    return {tensor.dtype == torch.float32 for tensor in tensors}


def test_whichever_side_computes_has_the_device_to_itself_and_the_weights_come_out_the_same(
    project, train, monkeypatch
):
    sides, seen = {}, set()

    def wrap(kind, name, around):
        original = getattr(kind, name)

        def method(self, *args, **options):
            sides[kind] = self
            return around(self, lambda: original(self, *args, **options))

        monkeypatch.setattr(kind, name, method)

    def moving(side, call):
        name, marked = ("world", replace(side.world, device=DEVICE)) if side is sides[Learner] else ("_device", DEVICE)
        with monkeypatch.context() as patch, HostIsFloat64():
            patch.setattr(side, name, marked)
            call()

    def observed(doing):
        def observe(side, call):
            learner, runner = sides[Learner], sides[Engine]._runner
            parts = {
                "model": on_device(learner.parameters.values()),
                "optimizer": on_device(each for state in learner.optimizer.state.values() for each in state.values()),
                "server": on_device(runner.model.parameters()),
                "kv_cache": {bool(runner._cache._layers) and doing != "generating"},
            }
            if learner.version:  # the optimizer has no state before
                seen.add((doing, *(part for part, places in parts.items() if True in places)))
                assert all(len(places) == 1 for places in parts.values())
            return call()

        return observe

    flags = f"{ON_POLICY} --max-steps 3 --ckpt.interval 9 --trainer.optim.eps 1e-4"
    train(f"{flags} --output-dir {project.folder}/apart")
    for kind, name in ((Learner, "place"), (Engine, "sleep"), (Engine, "wake")):
        wrap(kind, name, moving)
    wrap(Engine, "step", observed("generating"))
    wrap(Learner, "forward_backward", observed("gradient"))
    wrap(Learner, "optim_step", observed("update"))
    train(f"{flags} --inference.colocate")
    assert seen == {("generating", "server"), ("gradient", "model"), ("update", "model", "optimizer")}
    colocated, apart = (
        load_file(project.folder / run / "weights/step_3/model.safetensors") for run in ("run", "apart")
    )
    torch.testing.assert_close(colocated, apart, atol=1e-4, rtol=0)


def test_colocated_sides_take_turns_in_the_order_that_saves_memory(project, server, train, monkeypatch):
    events = []

    def recording(name):
        original = getattr(Learner, name)

        def method(self, *args, **parts):
            events.append(" ".join([name, *(part for part, is_on in parts.items() if is_on)]))
            return original(self, *args, **parts)

        monkeypatch.setattr(Learner, name, method)

    async def record(request, body, handler):
        is_held = request.path == "/v1/completions" and events[-1] in ("/update_weight_version", "place")
        if request.method == "POST" and not is_held:  # a server that is asleep holds the next batch's requests
            events.append(request.path_qs)
        return await handler(request)

    for name in ("place", "forward_backward", "optim_step"):
        recording(name)
    monkeypatch.setattr("orchestrator.servers.claim.RENEW_SECONDS", 600)  # a renewal can come at any moment
    server.hook = record
    train(f"{ON_POLICY} --inference.colocate --max-steps 2 --eval.interval 1")
    events = [event for before, event in pairwise(["", *events]) if event != before]
    start = events.index("/v1/completions")
    assert events[start : start + 11] == [
        "/v1/completions",  # the whole batch and the evaluation
        "/sleep?level=1&mode=keep",
        "place model",
        "forward_backward",
        "place model optimizer",
        "optim_step",
        "place",  # the two models never share the device
        "/wake_up?tags=weights",
        "/collective_rpc",
        "/update_weight_version",
        "/wake_up?tags=kv_cache",
    ]


def test_on_a_shared_device_the_trainer_never_holds_it_while_the_server_is_awake(server, train, monkeypatch):
    states, original = [], Learner.place

    def place(self, *, model, optimizer):
        turns = [path for path, _, _ in server.calls if path in ("/sleep", "/wake_up")]
        states.append((model, turns[-2:] != ["/wake_up"] * 2 and bool(turns)))  # waking takes two calls
        original(self, model=model, optimizer=optimizer)

    monkeypatch.setattr(Learner, "place", place)
    train("--inference.colocate --max-steps 2")
    train("--inference.colocate --ckpt.resume-step 2")
    assert (True, True) in states and (True, False) not in states
