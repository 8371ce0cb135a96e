"""The sampler's experts and kept tokens, from the embedded server to the trainer."""

import asyncio
import base64
import io
import json
from dataclasses import replace

import numpy as np
import pytest
import tomli
import torch
from aiohttp import web

import tandem
from inference.stock_vllm import check_vllm_can_start, serve_arguments
from inference.text.engine import Engine
from inference.text.runners import PlainRunner
from orchestrator.checkpoint import buffer_dataset
from orchestrator.rollouts.generation import Sampling
from orchestrator.servers.completions import TOKENS_ROUTE, read_reply
from orchestrator.servers.engine import Settings
from orchestrator.servers.vllm import VllmEngine
from shared.config.cli import to_toml
from shared.errors import InputError
from shared.rpc.choices import EXPERTS
from shared.runtime.placement import Gpu
from tests.inference.test_engine import make_sequences, run
from tests.support.choices import kept_lists, plainly_kept, routers_in
from tests.support.models import load_reference, make_model
from tests.support.project import Project
from tests.support.threads import orchestrate_here, trainer_thread, urls_flag

REPLAY, TRUNCATED = "--trainer.routing-replay", "--sampling.top-k 6 --sampling.top-p 0.8"
BOTH = f"{REPLAY} {TRUNCATED}"
GAME = """
class Game:
    def reset(self, prompt):
        self.turns = 0
        return prompt

    def step(self, reply):
        self.turns += 1
        return "b" if self.turns < 3 else None, reply.count("a") + len(set(reply)) / 10
"""
AGENT = """
import json, urllib.request

def run(prompt, base_url, api_key):
    def ask(role, messages, more):
        messages = [*messages, {"role": "user", "content": more}]
        body = json.dumps({"model": role, "messages": messages}).encode()
        headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{base_url}/chat/completions", body, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return [*messages, {"role": "assistant", "content": json.load(reply)["choices"][0]["message"]["content"]}]

    first = ask("left", [], "1")
    ends = {"left": [ask("left", first, "b"), ask("left", first, "c")], "right": [ask("right", first, "d")]}
    return {"roles": {role: sum(len(set(each[-1]["content"])) for each in own) for role, own in ends.items()}}
"""


@pytest.fixture
def project(tmp_path, model_of):
    return Project(tmp_path, model_of("moe"))


def own_experts(model, tokens):
    found = []
    hooks = [each.register_forward_hook(lambda *args: found.append(args[2][2])) for each in routers_in(model).values()]
    model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    return torch.stack(found, 1).numpy()


def train(project, server, flags):
    config = project.config(f"{urls_flag(server)} --eval.env [] --groups-per-step 2 {flags}")
    with trainer_thread(config):
        orchestrate_here(config)


def generate(server, config, prompt, sampling):
    async def ask():
        engine = VllmEngine(server.url, Settings.of(config))
        try:
            await engine.check_settings(will_reload=False)
            return await engine.generate(prompt, sampling, cache_salt="a", adapter=None)
        finally:
            await engine.close()

    return asyncio.run(ask())


@pytest.mark.parametrize(("top_k", "top_p"), [(6, 0.8), (None, 0.7), (3, 1)])
def test_the_server_reports_the_models_own_experts_and_the_plainly_kept_tokens(project, start_server, top_k, top_p):
    flags = f"{REPLAY} --sampling.temperature 0.7 --sampling.top-p {top_p}"
    flags += f" --sampling.top-k {top_k}" if top_k else ""
    server, model, prompt = start_server(flags=flags), load_reference(project.config().model.name), [0, 5, 9, 7, 5]
    for num_routed in (0, 3):  # the second request finds its prompt in the cache
        sampling = replace(Sampling.for_training(server.config, 3, num_routed), num_routed=num_routed)
        for reply in generate(server, server.config, prompt, sampling):
            tokens = [*prompt, *reply.ids[:-1]]
            np.testing.assert_array_equal(reply.choices[EXPERTS], own_experts(model, tokens)[num_routed:])
            rows = (model(torch.tensor([tokens])).logits[0, len(prompt) - 1 :] / 0.7).softmax(-1).detach().numpy()
            kept = [plainly_kept(row, top_k, top_p) for row in rows]
            assert kept_lists(reply.choices) == kept
            expected = [row[token] / row[own].sum() for row, token, own in zip(rows, reply.ids, kept, strict=True)]
            np.testing.assert_allclose(np.exp(reply.logprobs), expected, atol=1e-5)


@pytest.mark.parametrize(("kind", "runner"), [("moe", "TreeRunner"), ("hybrid moe", PlainRunner.__name__)])
def test_a_token_keeps_the_experts_that_it_had_when_the_weights_change(project, model_of, tmp_path, kind, runner):
    engine = Engine(project.config(f"{REPLAY} --model.name {model_of(kind)}"))
    assert type(engine._runner).__name__ == runner
    engine.waiting.extend(sequences := make_sequences([5, 9], max_tokens=8, stop=()))
    for _ in range(3):
        engine.step()
    engine.reload(str(other := make_model(tmp_path / "other", kind, seed=1)))
    models = load_reference(model_of(kind)), load_reference(other)
    for each in run(engine, sequences, 0):
        old, new = (own_experts(model, each.tokens_from(0)[:-1]) for model in models)
        cut = len(each.prompt) + 2
        np.testing.assert_array_equal(np.concatenate(each.experts), np.concatenate([old[:cut], new[cut:]]))


def misroute(server):
    """Its routers then take the experts with the lowest scores, and weigh them as usual. A full reload undoes it."""

    def lowest(router, inputs, outputs):
        chosen = (-outputs[0]).topk(2)[1]
        return outputs[0], outputs[0].softmax(-1).gather(1, chosen), chosen

    for router in routers_in(server.server._engine._runner.model).values():
        router.register_forward_hook(lowest)
    return server


@pytest.mark.slow
@pytest.mark.parametrize("task", ["turns and a critic", "an agent's branches and roles"])
def test_on_policy_the_gap_is_rounding_even_if_the_server_routes_otherwise(project, start_server, task):
    flags = f"{BOTH} --model.lora.rank 2 --buffer.max-staleness 0 --max-steps 2 --sampling.max-tokens 16"
    flags += " --model.seq-len 128 --trainer.optim.lr 0.01"
    (project.folder / "task.py").write_text(GAME + AGENT)
    if task == "turns and a critic":
        project.configure(environment="task.py:Game", reward=[])
        flags += " --critic.lr 1e-3 --critic.warmup-steps 0 --sampling.max-tokens 30"
    else:
        project.configure(agent="task.py:run", reward=[])
        flags += " --roles.right.own-adapter --group-size 3 --groups-per-step 1"
    train(project, server := misroute(start_server(flags=flags)), flags)
    assert all(0 < line["logprob_gap/mean"] < 1e-5 and not line["update_skipped"] for line in project.steps())
    assert any(body["sampling_params"]["routed_experts_prompt_start"] for body in server.bodies(TOKENS_ROUTE))
    assert max(row["num_turns"] for row in project.rollouts()) > 1
    assert not any("choices" in row for row in project.rollouts())


def test_without_replay_such_a_server_is_found_to_differ(project, start_server):
    with pytest.raises(InputError, match="differ by"):
        train(project, misroute(start_server()), "--model.lora.rank 2 --inference.max-logprob-gap 0.01")


@pytest.mark.slow
def test_a_checkpoint_keeps_the_choices_and_a_resume_without_replay_samples_anew(project, start_server, caplog):
    async def hold_back(request, body, handler):
        if request.path == "/collective_rpc":  # so that the next step's groups are in the checkpoint
            await asyncio.sleep(0.3)
        return await handler(request)

    server = start_server(hold_back, BOTH)
    train(project, server, f"{BOTH} --max-steps 2 --ckpt.interval 1")
    groups = buffer_dataset.load(project.run.checkpoint_at(1) / "buffer").pending.values()
    sequences = [each for group in groups for rollout in group.rollouts for each in rollout.payload.sequences]
    model = load_reference(project.config().model.name)
    assert sequences
    for each in sequences:
        np.testing.assert_array_equal(each.choices[EXPERTS], own_experts(model, each.token_ids[:-1].tolist()))
        assert all(token in kept for token, kept in zip(each.completion_ids, kept_lists(each.choices), strict=True))
    train(project, server, f"{BOTH} --max-steps 2 --ckpt.resume-step 1")
    assert "generated again" not in caplog.text
    train(project, server, f"{TRUNCATED} --max-steps 2 --ckpt.resume-step 1")
    assert "generated again. For each, trainer.routing_replay" in caplog.text


@pytest.mark.parametrize(("flags", "key"), [(REPLAY, "trainer.routing_replay"), (TRUNCATED, "sampling.top_k")])
def test_a_server_that_does_not_report_is_refused_before_any_rollout(project, server, flags, key):
    with pytest.raises(InputError, match=f"{key}: {server.url} does not report"):
        train(project, server, flags)
    asked = [body.get("sampling_params", body) for route, body, _ in server.calls if body and "cache_salt" in body]
    assert all(each["max_tokens"] == each["n"] == 1 for each in asked)


def test_a_loop_of_your_own_trains_with_a_replys_choices_and_not_without(project, start_server):
    async def main():
        async with asyncio.timeout(60), tandem.connect(tomli.loads(to_toml(config))) as client:
            samples = [reply.to_sample(index - 1.5) for index, reply in enumerate(await client.sample("2", 4))]
            with pytest.raises(InputError, match="sample 0 lacks the `choices` of its reply"):
                await client.forward_backward([replace(samples[0], choices={})])
            for scores, sample in zip(await client.score(samples), samples, strict=True):
                assert scores == pytest.approx(sample.logprobs, abs=1e-5)
            await client.sample("2", temperature=0)
            await client.forward_backward([*samples, client.supervised_sample("1", "abc")])
            return await client.optim_step()

    config = project.config(f"{urls_flag(misroute(start_server(flags=BOTH)))} {BOTH} --model.lora.rank 2")
    with trainer_thread(config):
        assert 0 < asyncio.run(main())["logprob_gap/mean"] < 1e-5


def as_npy(array):
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    "fault",
    [
        {},
        {"routed_experts": as_npy(np.zeros((4, 2, 2), np.uint8))},
        {"routed_experts": "no array"},
        {"routed_experts": ""},
        {"sampling_mask": [[5, 9]]},
        {"sampling_mask": [[5, 9], [7]]},
    ],
)
def test_choices_that_do_not_fit_cost_their_rollout_alone(project, fault):
    choice = {"index": 0, "text": "", "finish_reason": "stop", "token_ids": [5, 6], "sampling_mask": [[5, 9], [6]]}
    choice |= {"logprobs": {"token_logprobs": [-1, 0]}, "routed_experts": as_npy(np.zeros((3, 2, 2), np.uint8))}
    raw = json.dumps({"choices": [choice | fault]}).encode()
    [reply] = read_reply(raw, [3, 4], Sampling.for_training(project.config(BOTH), 1, 0), "url")
    assert ("cannot be replayed" in (reply.failure or "")) == bool(fault)


def test_vllm_gets_its_flags_or_is_refused_where_it_cannot_report(project):
    gpu, flags = Gpu(80 << 30, 9), {"--enable-return-routed-experts", "--return-sampling-mask", "--enable-scale-out"}
    assert flags <= set(serve_arguments(project.config(BOTH), gpu, is_colocated=False))
    assert not flags & set(serve_arguments(project.config(), gpu, is_colocated=False))
    for given, device, key in [
        (REPLAY, None, "trainer.routing_replay"),
        ("--sampling.top-p 0.9", None, "sampling.top_p"),
        (f"{TRUNCATED} --eval.temperature 1", gpu, "eval.top_k"),
    ]:
        with pytest.raises(InputError, match=f"^{key}: "):
            check_vllm_can_start(project.config(given), device)


def test_a_vllm_that_reports_kept_tokens_gets_no_request_that_it_would_refuse(project, start_server):
    async def as_vllm(request, body, handler):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": project.config().model.name, "owned_by": "vllm"}]})
        if body and "max_tokens" in body and not (body["temperature"] > 0 and body["top_k"] > 0):
            return web.Response(status=400)
        return await handler(request)

    strict, plain = start_server(as_vllm, TRUNCATED), start_server()
    for sampling in (Sampling(1, 0, 6, 0), Sampling(1, 1, 6, 0)):
        [found], [expected] = (generate(server, server.config, [0, 5], sampling) for server in (strict, plain))
        assert found.ids.tolist() == expected.ids.tolist()
