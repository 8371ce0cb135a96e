import numpy as np
import pytest
import torch
from aiohttp import web

from inference.stock_vllm import check_vllm_can_start, find_vllm, serve_arguments
from inference.text.int8 import Int8Weight
from inference.text.sequences import Sequence
from orchestrator.servers.scoring import _serving_config
from shared.config import Config, InferenceConfig
from shared.errors import InputError, TandemError
from shared.rpc.samples import Sample
from tests.inference.test_engine import assert_exact, make_engine, make_sequences, run
from tests.inference.test_stock_vllm import H100, T4
from tests.support.models import VOCAB, load_reference, make_model, reference_logprobs
from tests.support.threads import single_world, urls_flag
from trainer.learner import Learner

INT8, FP8 = "--inference.quantization int8", "--inference.quantization fp8 --eval.env []"


def quantized(sequences):
    for sequence in sequences:
        sequence.is_quantized = True
    return sequences


@torch.no_grad()
def gap(folder, sequences):
    model = load_reference(folder)
    own = torch.cat([reference_logprobs(model, each.prompt, each.completion, each.temperature) for each in sequences])
    return (own - torch.tensor([logprob for each in sequences for logprob in each.logprobs])).abs().mean()


@pytest.mark.parametrize("width", [33, 48, 576])
def test_a_product_is_close_whatever_the_size_of_each_row(width):
    random = torch.Generator().manual_seed(width)
    inputs, weight = (
        torch.randn(size, width, generator=random) * torch.logspace(-4, 4, size)[:, None] for size in (9, 50)
    )
    inputs[0] = 0
    errors = Int8Weight(weight).multiply(inputs) - inputs @ weight.T
    assert (errors.abs() <= 0.08 * inputs.norm(dim=1)[:, None] * weight.norm(dim=1) / width**0.5).all()


def test_one_huge_channel_does_not_drown_the_others():
    random = torch.Generator().manual_seed(0)
    inputs, weight = torch.randn(8, 256, generator=random), torch.randn(64, 256, generator=random)
    inputs[:, 5], weight[:, 5] = 150, 0  # rounded as they are, nearly all other inputs would be 0
    assert (Int8Weight(weight).multiply(inputs) - inputs @ weight.T).norm() < 0.2 * (inputs @ weight.T).norm()


@pytest.mark.slow
def test_the_log_probabilities_are_those_of_the_distribution_that_was_drawn_from(model_of):
    sequences = [Sequence([0, 5, 6], 1, 2.0, frozenset(), np.random.default_rng(seed)) for seed in range(500)]
    run(make_engine(model_of("llama")), quantized(sequences), 500)
    reported = {each.completion[0]: each.logprobs[0] for each in sequences}
    assert len(reported) == len(VOCAB) and np.exp(list(reported.values())).sum() == pytest.approx(1, abs=1e-5)
    assert 1e-3 < gap(model_of("llama"), sequences) < 0.05


@pytest.mark.parametrize("kind", ["llama", "moe", "recurrent"])
def test_true_weights_share_no_prefix_with_the_copy_and_a_reload_renews_the_copy(model_of, tmp_path, kind):
    engine, exact, rounded = make_engine(model_of(kind)), *(make_sequences([20], max_tokens=6) for _ in range(2))
    run(engine, quantized(rounded) + exact)
    for sequence in exact:
        assert_exact(load_reference(model_of(kind)), sequence)
    assert 1e-3 < gap(model_of(kind), rounded) < 0.15
    engine.reload(str(make_model(tmp_path, kind, seed=1)))
    after = run(engine, quantized(make_sequences([20], max_tokens=6)))
    assert 1e-3 < gap(tmp_path, after) < 0.15 < 0.5 < gap(model_of(kind), after)


def test_gspo_clips_no_fresh_rollout_of_the_copy(model_of):
    samples = [
        Sample.of(each.tokens_from(0), range(9, 21), each.logprobs, (-1) ** index)
        for index, each in enumerate(run(make_engine(model_of("llama")), quantized(make_sequences([9] * 4, 12, ()))))
    ]

    def clipped_share(**inference):
        tables = {"model": {"name": str(model_of("llama"))}, "trainer": {"loss": {"function": "gspo"}}}
        learner = Learner(Config(**tables, inference=inference), single_world())
        learner.forward_backward(samples, 0.7)
        return learner.optim_step(0)["clipped/share"]

    assert clipped_share(quantization="int8") == 0 and clipped_share() > 0.2


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["", "--model.lora.rank 2"])
def test_a_run_trains_on_the_copy_and_evaluates_the_true_weights(project, start_server, train, lora):
    server = start_server(flags=INT8)
    train(f"{INT8} {urls_flag(server)} {lora} --max-steps 2 --buffer.max-staleness 0")
    requests = server.bodies("/v1/completions")
    assert {(body["temperature"], body.get("quantized")) for body in requests} == {(1, True), (0, None)}
    assert all(1e-3 < step["logprob_gap/mismatch"] < 0.15 for step in project.steps()) and project.evals()


@pytest.mark.slow
def test_an_ignored_update_is_found_though_it_is_smaller_than_the_copys_error(start_server, train):
    async def ignore_updates(request, body, handler):
        if request.path == "/collective_rpc" and not body["kwargs"]["weights_path"].endswith("step_0"):
            return web.json_response({"results": [None]})
        return await handler(request)

    with pytest.raises(TandemError, match=r"differ by 0\.0.*the limit is 0\.001.*it ignores updates"):
        train(f"{INT8} {urls_flag(start_server(ignore_updates, INT8))} --trainer.optim.lr 1e-4")


@pytest.mark.parametrize("flags", [INT8, FP8])
def test_a_server_without_the_quantization_is_refused(train, flags):
    with pytest.raises(InputError, match=r"inference\.quantization: .* has none, and this run (int8|fp8)"):
        train(flags)


def test_a_vllm_in_fp8_is_refused_by_a_run_that_counts_on_true_weights(project, server, train):
    async def as_vllm(request, body, handler):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": project.config().model.name, "owned_by": "vllm"}]})
        if request.path == "/server_info":
            return web.json_response({"vllm_config": "seed=0, quantization=fp8_per_tensor, quantization_config=None"})
        return await handler(request)

    server.hook = as_vllm
    with pytest.raises(InputError, match="has fp8, and this run none"):
        train()


def test_fp8_reaches_vllm_but_no_teacher_and_no_evaluation(project):
    config = project.config(f"{FP8} --teacher.name {project.config().model.name}")
    assert "--quantization=fp8_per_tensor" in serve_arguments(config, H100, is_colocated=False)
    teacher = serve_arguments(_serving_config("teacher", config, is_sharing=False), H100, is_colocated=False)
    assert not any(each.startswith("--quantization") for each in teacher)
    with pytest.raises(InputError, match="an evaluation needs the true ones"):
        project.config("--inference.quantization fp8")
    with pytest.raises(InputError, match="fp8 only from 16 bits"):
        check_vllm_can_start(config, T4)


@pytest.mark.parametrize(
    ("kind", "command", "has_gpu"),
    [("int8", "true", False), ("int8", None, True), ("fp8", "true", False), ("fp8", None, True)],
)
def test_a_backend_that_cannot_quantize_so_is_refused(kind, command, has_gpu):
    inference = InferenceConfig(quantization=kind, vllm_command=command, backend="auto" if command else "embedded")
    with pytest.raises(InputError, match=f"inference.quantization: {kind} needs"):
        find_vllm(inference, has_gpu=has_gpu)
