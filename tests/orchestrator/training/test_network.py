"""Weights over the network, to the embedded server. tests/contract has the same with vLLM."""

import asyncio
import json

import pytest

from orchestrator.training import weight_patching
from orchestrator.training.weight_network import check_transport
from shared.errors import InputError
from shared.rpc import weight_patches
from shared.rpc.weight_parcels import ROUTE
from tandem.audit import audit
from tandem.evaluate import evaluate
from tests.support.threads import orchestrate_here, trainer_thread, urls_flag

ON_POLICY = "--buffer.max-staleness 0 --trainer.optim.lr 0.01"


@pytest.fixture
def network(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_patches, "PIECE_BYTES", 4000)
    return f"--inference.weight-transport network --inference.weights-dir {tmp_path}/received"


def run(project, flags, beside=None):
    config = project.config(flags)
    with trainer_thread(config):
        orchestrate_here(config, beside)
    assert not audit(project.run.root).breaches
    return config


def received(tmp_path):
    return [path for path in tmp_path.glob("received/*/*") if path.is_dir()]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--model.lora.rank 2", "--inference.colocate"])
def test_the_server_never_hears_of_the_run_folder_and_stays_on_policy(project, start_server, network, tmp_path, flags):
    server = start_server(flags=network)
    config = run(project, f"{network} {urls_flag(server)} {ON_POLICY} {flags} --max-steps 5")
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-4
    assert str(project.run.root) not in json.dumps(server.calls)
    assert len(received(tmp_path)) == (2 if "lora" in flags else 1) and not project.run.patches.exists()
    routes = " ".join(route for route, _, _ in server.calls if route in (ROUTE, "/pause", "/resume"))
    assert f"/pause {ROUTE}" not in routes  # the pause covers only the swap
    metrics = asyncio.run(evaluate(config, project.run.weights_at(5)))
    assert metrics["eval/letters/reward"] == project.evals()[-1]["eval/letters/reward"]
    server.stop()
    assert not list(tmp_path.glob("received/*"))


@pytest.mark.slow
def test_servers_stay_on_policy_across_whole_exports_and_kept_ones(project, start_server, network, monkeypatch, caplog):
    monkeypatch.setattr(weight_patching, "MAX_PATCHES", 2)
    servers, seen = [start_server(flags=network) for _ in range(2)], []

    async def watch(teardown):
        while True:
            seen.append(len(list(project.run.patches.glob("*.patch"))))
            await asyncio.sleep(0.01)

    flags = f"{network} {urls_flag(*servers)} {ON_POLICY} --max-steps 7 --ckpt.keep-weights-every 2"
    run(project, flags, watch)
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-4 and "did not fit" not in caplog.text
    kept = {(project.run.weights_at(step) / "model.safetensors").read_bytes() for step in (2, 4, 6)}
    assert len(kept) == 3 and 0 < max(seen) <= 3


@pytest.mark.slow
def test_only_a_server_that_joins_is_told_to_drop_its_kv_cache(project, start_server):
    async def hook(request, body, handler):
        if request.path == "/pause":
            asked.append(request.query["clear_cache"])
        return await handler(request)

    asked = []
    run(project, f"{urls_flag(start_server(hook))} --max-steps 3")
    assert asked[0] == "true" and set(asked[1:]) == {"false"}


@pytest.mark.slow
def test_in_bfloat16_at_a_small_rate_a_sync_is_a_small_part_of_the_weights(project, start_server, network):
    flags = f"{network} --model.dtype bfloat16"
    run(project, f"{flags} {urls_flag(start_server(flags=flags))} --trainer.optim.lr 1e-6")
    size = (project.run.weights_at(4) / "model.safetensors").stat().st_size
    assert all(0 < line["sync/bytes"] < size / 10 for line in project.steps()[1:])


@pytest.mark.slow
def test_a_server_whose_copy_has_changed_gets_the_whole_model(project, start_server, network, tmp_path, caplog):
    async def hook(request, body, handler):
        if request.method == "PUT" and len(project.steps()) >= 2 and not damaged:
            for path in [folder / "config.json" for folder in received(tmp_path)]:
                damaged.append(path.write_text(path.read_text().replace("llama", "LLAMA")))
        return await handler(request)

    damaged = []
    server = start_server(hook, network)
    run(project, f"{network} {urls_flag(server)} {ON_POLICY} --max-steps 5")
    assert (
        caplog.text.count("a patch did not fit") == 1
        and max(line["logprob_gap/mean"] for line in project.steps()) < 1e-4
    )


@pytest.mark.slow
def test_a_server_that_restarts_gets_the_whole_model_and_rejoins(project, start_server, network, caplog):
    async def restart(teardown):
        while len(project.steps()) < 2:
            await asyncio.sleep(0.01)
        await asyncio.to_thread(lambda: (server.stop(), server.start()))

    server = start_server(flags=network)
    run(project, f"{network} {urls_flag(server)} {ON_POLICY} --max-steps 12", restart)
    assert "out of service" in caplog.text and max(line["logprob_gap/mean"] for line in project.steps()) < 1e-4


@pytest.mark.slow
def test_the_secret_must_be_the_same_on_both_sides(project, start_server, network, monkeypatch):
    monkeypatch.setenv("TANDEM_SECRET", "a" * 16)
    flags = f"{network} {urls_flag(start_server(flags=network))} --max-steps 1"
    monkeypatch.setenv("TANDEM_SECRET", "b" * 16)
    with pytest.raises(InputError, match="refuses the weights: TANDEM_SECRET differs"):
        run(project, flags)
    monkeypatch.setenv("TANDEM_SECRET", "a" * 16)
    run(project, flags)


@pytest.mark.slow
def test_beyond_loopback_both_sides_need_the_secret(project, network, command):
    with pytest.raises(InputError, match=r"inference.urls.*TANDEM_SECRET"):
        check_transport(project.config(f'{network} --inference.urls ["http://192.0.2.1:8000"]'))
    inference = command("inference", f"{network} --inference.host 0.0.0.0")
    assert inference.wait() == 2 and "TANDEM_SECRET" in inference.output


def test_a_server_that_expects_files_is_refused_with_the_fix(project, server, network):
    with pytest.raises(InputError, match="takes no weights over the network"):
        run(project, f"{network} {urls_flag(server)}")
