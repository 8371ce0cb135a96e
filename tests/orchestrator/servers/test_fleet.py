"""Several servers, their settings, and the weights that they hold."""

import asyncio
from pathlib import Path

import pytest
import torch
from aiohttp import web
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader

from orchestrator.checkpoint import buffer_dataset
from orchestrator.servers import fleet
from orchestrator.servers.calls import RateLimiter
from shared.errors import InputError, TandemError
from shared.runtime.layout import steps_in
from tandem.audit import audit
from tests.orchestrator.test_failures import edit_choices
from tests.support.models import load_reference, reference_logprobs
from tests.support.scripted import sequence_of
from tests.support.threads import urls_flag
from trainer.learner import Learner

ON_POLICY = "--buffer.max-staleness 0 --trainer.optim.lr 0.01"


def answering(route, status, body):
    async def hook(request, _, handler):
        return web.json_response(body, status=status) if request.path == route else await handler(request)

    return hook


@pytest.mark.parametrize(
    ("hook", "flags", "message"),
    [
        (answering("/weight_info", 404, {"detail": "Not Found"}), "", "start vLLM with VLLM_SERVER_DEV_MODE=1"),
        (answering("/v1/models", 401, {"error": "Unauthorized"}), "", "set TANDEM_API_KEY"),
        (answering("/v1/models", 200, {"data": [{"id": "x", "root": "org/other"}]}), "", "serves org/other, not"),
        (None, "--model.seq-len 65", "context of 64 tokens: start it with --max-model-len 65"),
        (answering("/v1/load_lora_adapter", 404, {}), "--model.lora.rank 2", "--enable-lora"),
        (answering("/collective_rpc", 500, {"error": "Repo id must be"}), "", "run folder at the same path"),
        (None, "--model.overrides.rms-norm-eps 1.0", "differ by .* in log-probability at version 0.*its overrides"),
    ],
)
def test_a_misconfigured_server_is_refused_with_the_fix_before_any_rollout(server, train, hook, flags, message):
    server.hook = hook
    with pytest.raises(TandemError, match=message):
        train(flags)
    assert not server.bodies("/v1/completions")


@pytest.mark.slow
def test_raw_logprobs_are_refused_unless_the_temperature_is_one(project, server, train, model_of):
    def make_raw(body, choices):
        for choice in choices:
            raw = reference_logprobs(load_reference(model_of("llama")), body["prompt"], choice["token_ids"])
            choice["logprobs"]["token_logprobs"] = raw.tolist()

    server.hook, server.sees_checks = edit_choices(make_raw), True
    with pytest.raises(InputError, match="--logprobs-mode processed_logprobs"):
        train("--sampling.temperature 0.9")
    train("--max-steps 1 --trainer.optim.lr 0 --eval.env []")
    assert project.steps()[0]["logprob_gap/mean"] < 1e-4


@pytest.mark.slow
def test_the_api_key_comes_from_its_variable_and_stays_out_of_the_run_folder(project, server, train, monkeypatch):
    async def guard(request, body, handler):
        is_allowed = request.headers.get("Authorization") == "Bearer sesame"
        return await handler(request) if is_allowed else web.Response(status=401)

    server.hook = guard
    monkeypatch.setenv("TANDEM_API_KEY", "sesame")
    train("--max-steps 1")
    assert not any(b"sesame" in path.read_bytes() for path in project.run.root.rglob("*") if path.is_file())


@pytest.mark.slow
def test_a_server_that_served_another_run_gets_this_ones_weights_first(project, train):
    train(f"{ON_POLICY} --output-dir {project.folder}/earlier")
    train(f"{ON_POLICY} --max-steps 1")
    assert project.steps()[0]["logprob_gap/mean"] < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("recovers", [False, True])
def test_a_server_that_acknowledges_updates_and_ignores_them_is_found(project, server, train, caplog, recovers):
    async def ignore_updates(request, body, handler):
        if request.path == "/collective_rpc" and not body["kwargs"]["weights_path"].endswith("step_0"):
            has_failed_twice = server.bodies("/collective_rpc").count(body) > 1
            if not (recovers and (has_failed_twice or len(project.steps()) > 3)):
                return web.json_response({"results": [None]})
        return await handler(request)

    server.hook, flags = ignore_updates, "--buffer.max-staleness 2 --max-steps 6"
    if recovers:
        train(flags)
        assert "had missed an update" in caplog.text
    else:
        with pytest.raises(TandemError, match=r"at version 3.*it ignores updates"):
            train(flags)


@pytest.mark.slow
def test_one_unlucky_probe_does_not_end_the_run(project, server, train, caplog):
    def spoil_the_first_seed(body, choices):
        if body["seed"] == next(iter(spoilt), body["seed"]):
            spoilt.append(body["seed"])
            for choice in choices:
                choice["logprobs"]["token_logprobs"] = [each - 1 for each in choice["logprobs"]["token_logprobs"]]

    server.hook, server.sees_checks, spoilt = edit_choices(spoil_the_first_seed), True, []
    train("--max-steps 1 --eval.env []")
    assert len(spoilt) == 1 and len(project.steps()) == 1 and "missed an update" not in caplog.text


@pytest.mark.slow
def test_a_dead_servers_work_moves_and_it_gets_the_weights_before_any_request(project, start_server, server, train):
    async def slowly(request, body, handler):
        await asyncio.sleep(0.2 if request.path == "/v1/completions" else 0)
        return await handler(request)

    async def restart(teardown):
        while len(project.steps()) < 2 or second.calls[-1][0] != "/v1/completions":
            await asyncio.sleep(0.01)
        await asyncio.to_thread(second.stop)
        second.calls.clear()
        await asyncio.to_thread(second.start)  # at once, and on the base weights

    second, server.hook = start_server(slowly), slowly
    train(f"{ON_POLICY} {urls_flag(server, second)} --max-steps 12", restart)
    served = [label for path, body, label in second.calls if path == "/v1/completions"]
    assert served and "default" not in served
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-4
    assert not project.rollouts("failed") and not audit(project.run.root).breaches


@pytest.mark.slow
def test_a_server_whose_reload_failed_stays_paused_while_the_others_go_on(project, start_server, server, train):
    async def fail_the_second_reload(request, body, handler):
        is_bad = request.path == "/collective_rpc" and body["kwargs"]["weights_path"].endswith("step_1")
        return web.Response(status=500) if is_bad else await handler(request)

    broken = start_server(fail_the_second_reload)
    train(f"{ON_POLICY} {urls_flag(server, broken)}")
    routes = [path for path, _, _ in broken.calls if path in ("/collective_rpc", "/resume", "/v1/completions")]
    assert routes[-1] == "/collective_rpc" and routes.count("/collective_rpc") == 2
    assert len(project.groups()) == 16 and not project.rollouts("failed")


@pytest.mark.slow
def test_groups_go_to_the_least_loaded_server_within_the_cap(start_server, server, train):
    open_now, peaks = {}, []

    def counting(name, seconds):
        async def hook(request, body, handler):
            size = body["n"] if request.path == "/v1/completions" else 0
            open_now[name] = open_now.get(name, 0) + size
            peaks.append(sum(open_now.values()))
            await asyncio.sleep(seconds if size else 0)
            response = await handler(request)
            open_now[name] -= size
            return response

        return hook

    slow, server.hook = start_server(counting("slow", 1.5)), counting("fast", 0.01)
    train(f"{urls_flag(slow, server)} --inference.max-inflight 8 --buffer.max-staleness 4 --eval.env []")
    assert max(peaks) == 8 and 0 < len(slow.group_requests()) < len(server.group_requests()) / 2


def test_the_pacer_spaces_requests():
    async def waits(rate_limiter):
        loop, times = asyncio.get_running_loop(), []
        start = loop.time()
        for _ in range(5):
            await rate_limiter.wait()
            times.append(loop.time() - start)
        return times

    assert all(elapsed >= index * 0.05 - 1e-3 for index, elapsed in enumerate(asyncio.run(waits(RateLimiter(20)))))


@pytest.mark.slow
def test_control_calls_get_through_with_512_requests_open(server, train, monkeypatch):
    """The requests are held until all have arrived and a health check has come after them."""
    monkeypatch.setattr(fleet, "CHECK_SECONDS", 0.1)
    released = []

    async def hold(request, body, handler):
        if request.path == "/health" and len(server.group_requests()) == 512:
            released.append(True)
        while request.path == "/v1/completions" and not released:
            await asyncio.sleep(0.2)
        return await handler(request)

    server.hook = hold
    train("--max-steps 1 --groups-per-step 512 --group-size 2 --inference.max-inflight 1024 --eval.env []")
    assert released


@pytest.mark.slow
def test_the_same_ids_reach_the_batch_the_log_and_the_saved_buffer(project, server, train, monkeypatch):
    def unusual_split(body, choices):
        for choice in choices:  # this text would tokenize to other ids
            choice["text"] = "a" * (choice["index"] + 1)
            sent.add((*body["prompt"], *choice["token_ids"]))

    sent, received, original = set(), [], Learner.forward_backward
    monkeypatch.setattr(Learner, "forward_backward", lambda *args: (received.extend(args[1]), original(*args))[1])
    server.hook = edit_choices(unusual_split)
    train("--buffer.max-staleness 3")
    logged = [(*row["prompt_ids"], *row["completion_ids"]) for row in project.rollouts()]
    assert sorted(logged) == sorted(tuple(sample.tokens) for sample in received) and set(logged) <= sent
    pending = buffer_dataset.load(project.run.checkpoint_at(2) / "buffer").pending.values()
    saved = {tuple(sequence_of(rollout).token_ids) for group in pending for rollout in group.rollouts}
    assert saved and saved <= set(logged)


@pytest.mark.slow
@pytest.mark.parametrize("colocate", [False, True])
def test_an_adapters_folder_stays_while_a_request_uses_it(project, server, train, colocate):
    folders, still_there = {}, []

    async def hold_one_group(request, body, handler):
        if request.path == "/v1/load_lora_adapter" and body:
            folders[body["lora_name"]] = Path(body["lora_path"])
        if request.path == "/v1/completions" and len(server.group_requests()) == 12 and not still_there:
            still_there.append(None)
            while len(folders) < 3:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.3)
            still_there.append(folders[body["model"]].exists())
        return await handler(request)

    server.hook = hold_one_group
    train(f"--model.lora.rank 2 --buffer.max-staleness 2 --eval.env [] --inference.colocate {colocate}")
    assert still_there == [None, True] and list(steps_in(project.run.weights)) == [4]
    assert not server.bodies("/collective_rpc") and not server.bodies("/pause")
    assert len(server.bodies("/v1/unload_lora_adapter")) == len(folders) == 5


@pytest.mark.slow
def test_a_lora_run_resumes_exactly_and_only_with_the_same_adapter(project, train):
    def adapter():
        return load_file(project.run.weights_at(4) / "adapter_model.safetensors")

    flags = f"{ON_POLICY} --model.lora.rank 2 --trainer.optim.eps 1e-4"
    train(flags)
    unbroken = adapter()
    saved = FileSystemReader(project.run.checkpoint_at(2) / "trainer").read_metadata().state_dict_metadata
    assert all("lora_" in name for name in set(saved) - {"version"})
    train(f"{flags} --ckpt.resume-step 2")
    torch.testing.assert_close(adapter(), unbroken, atol=1e-5, rtol=0)
    assert all(tensor.any() for tensor in unbroken.values())
    with pytest.raises(InputError, match=r"model.lora.rank is 4"):
        train(f"{flags} --ckpt.resume-step 2 --model.lora.rank 4")


@pytest.mark.slow
def test_lora_refuses_a_server_whose_base_weights_another_run_moved_however_little(project, train):
    train(f"--model.lora.rank 2 --max-steps 1 --output-dir {project.folder}/adapter")
    train(f"--model.lora.rank 2 --max-steps 1 --output-dir {project.folder}/second_adapter")
    train(f"--trainer.optim.lr 1e-9 --max-steps 1 --output-dir {project.folder}/full")
    with pytest.raises(InputError, match="LoRA needs the published ones: restart it"):
        train("--model.lora.rank 2")


def test_a_failed_reload_stops_the_start_even_beside_a_good_server_and_later_runs_too(start_server, server, train):
    broken = start_server(answering("/collective_rpc", 500, {}))
    with pytest.raises(InputError, match="run folder at the same path"):
        train(urls_flag(server, broken))
    broken.hook = None
    with pytest.raises(InputError, match="stays paused: restart it"):
        train(urls_flag(broken))
    assert not broken.bodies("/resume")


@pytest.mark.slow
def test_a_failed_health_check_in_the_middle_of_a_reload_loses_nothing(project, server, train):
    stage = []

    async def hiccup(request, body, handler):
        if request.path == "/collective_rpc" and project.steps() and not stage:
            stage.append("reloading")
            await asyncio.sleep(60)
        if request.path == "/health" and 0 < len(stage) <= 3:  # a check is made three times
            stage.append("hiccuped")
            return web.Response(status=503)
        return await handler(request)

    server.hook = hiccup
    train(ON_POLICY)
    assert stage[-1] == "hiccuped" and max(line["logprob_gap/mean"] for line in project.steps()) < 1e-4


@pytest.mark.slow
def test_a_server_that_holds_the_check_for_ever_does_not_stall_training_and_is_asked_again(project, server, train):
    async def hold(request, body, handler):
        is_held = body and body.get("user") == "check" and body["cache_salt"].endswith("v3")
        await asyncio.sleep(600 if is_held else 0)
        return await handler(request)

    server.hook, server.sees_checks = hold, True
    train()
    checks = [body for body in server.bodies("/v1/completions") if body["user"] == "check"]
    assert [body["cache_salt"][-2:] for body in checks] == ["v0", "v3", "v4"] and len(project.steps()) == 4
    assert {body["priority"] for body in checks} == {-1}


@pytest.mark.slow
def test_a_server_that_is_out_of_service_counts_as_neither_idle_nor_loaded(project, start_server, server, train):
    async def slowly(request, body, handler):
        await asyncio.sleep(1 if request.path == "/v1/completions" else 0)
        return await handler(request)

    server.hook = slowly
    train(f"{urls_flag(server, start_server(answering('/health', 503, {})))} --max-steps 1 --eval.env []")
    [step] = project.steps()
    assert step["servers/in_service"] == 1 and step["time/servers_idle"] <= step["time/step"] - 1
    assert step["servers/load"] * step["time/step"] >= 16


@pytest.mark.slow
def test_requests_carry_nothing_of_openais_variables(server, train, monkeypatch):
    async def record(request, body, handler):
        headers.extend(request.headers.values())
        return await handler(request)

    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_BASE_URL"):
        monkeypatch.setenv(name, "not-for-this-server-é")
    monkeypatch.setenv("TANDEM_API_KEY", "clé")
    headers, server.hook = [], record
    train("--max-steps 1")
    assert server.bodies("/v1/completions") and not any("not-for-this-server" in value for value in headers)
