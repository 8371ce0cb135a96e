"""Whole runs in which roles have adapters of their own. tests/trainer/test_role_adapters.py checks their updates."""

import asyncio
import json
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from aiohttp import web

from inference.stock_vllm import serve_arguments
from orchestrator.monitor.diagnosis import UNUSED_ADAPTER, diagnose
from shared.config.adapters import with_adapters_merged
from shared.errors import InputError, Stopped, TandemError
from tandem.audit import audit
from tandem.evaluate import evaluate
from tandem.export import export
from tandem.plan.memory import MemoryPlan
from tests.orchestrator.envs.agents.test_runs import trained
from tests.orchestrator.test_deterministic import run, unsteady
from tests.support.policies import FOLDERS, LORA, ROLES, assert_each_role_was_sampled_by_its_adapter, use_roles
from tests.support.project import Project
from tests.support.threads import ServerThread, single_world, urls_flag, wait_until
from tests.tandem.test_api import use  # noqa: F401
from tests.tandem.test_export import tensors_in

BEST = "eval/letters/role/digits/reward"
FLAGS = f"{LORA} {ROLES} --deterministic --ckpt.keep-weights-every 1 --ckpt.keep-best {BEST}"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model_of):
    run(project := use_roles(Project(tmp_path_factory.mktemp("policies"), model_of("llama"))), FLAGS)
    return project


@pytest.fixture
def copy(finished, project):
    """Of the finished run."""
    shutil.copytree(finished.run.root, project.run.root, symlinks=True)
    return use_roles(project)


@pytest.mark.slow
def test_each_role_is_sampled_and_trained_by_its_own_adapter_within_the_bound(finished, model_of):
    assert_each_role_was_sampled_by_its_adapter(finished, model_of("llama"), 4)
    assert [line["staleness/max"] for line in finished.steps()] == [0, 1, 1, 1]
    assert not audit(finished.run.root).breaches
    assert UNUSED_ADAPTER not in [each.title for each in diagnose(finished.steps())]
    for line in finished.steps():
        rows = [row for row in finished.rollouts("trained") if row["step"] == line["step"]]
        for role, prefix in {"letters": "role/letters", "digits": "role/digits", "shared": "main_adapter"}.items():
            assert line[f"{prefix}/tokens/trained"] == sum(row["length"] for row in rows if row["role"] == role)
        assert line["logprob_gap/mismatch"] < 1e-4


@pytest.mark.slow
def test_the_best_weights_and_an_export_have_every_adapter(finished, tmp_path):
    best = max(finished.evals(), key=lambda line: line[BEST])["step"]
    adapters = {str(Path(folder, "adapter_model.safetensors")) for folder in FOLDERS.values()}
    kept, saved = tensors_in(finished.run.best.resolve()), tensors_in(finished.run.weights_at(best))
    assert best and set(kept) == adapters
    torch.testing.assert_close(kept, {name: saved[name] for name in adapters}, atol=0, rtol=0)

    with mock.patch("trainer.world.join_world", single_world):
        export(finished.run.checkpoint_at(4), tmp_path / "model", "float32", merge=True)
    tensors = tensors_in(tmp_path / "model")
    assert len(tensors) == 6
    torch.testing.assert_close(tensors, tensors_in(finished.run.weights_at(4)), atol=0, rtol=0)


@pytest.mark.slow
def test_eval_uses_the_adapters_that_the_weights_have(finished, tmp_path, caplog):
    def scores(flags, weights):
        config = finished.config(f"{flags} {urls_flag(server)}")
        return asyncio.run(evaluate(config, weights, tmp_path / str(len(server.calls))))

    server, last = ServerThread(finished.config()).start(), finished.run.weights_at(4)
    try:
        found, expected = scores("", last), finished.evals()[-1]
        keys = [f"eval/letters/role/{role}/reward" for role in FOLDERS]
        assert [found[key] for key in keys] == [expected[key] for key in keys]
        assert scores(f"{LORA} {ROLES}", last / "roles/digits")[BEST] == expected[BEST]
        assert "no adapter for digits, letters, so the shared weights answer" in caplog.text
        assert server.server._engine.adapters.names == {}
    finally:
        server.stop()
    shutil.copytree(last, broken := tmp_path / "broken")
    (broken / "roles/digits/adapter_model.safetensors").unlink()
    with pytest.raises(InputError, match=r"roles/digits/adapter_model\.safetensors is damaged"):
        scores("", broken)


@pytest.mark.slow
def test_faults_the_network_and_a_resume_change_no_bit(finished, project):
    async def stop_after_step_2(teardown):
        while len(project.steps()) < 2:
            await asyncio.sleep(0.005)
        teardown.fail(Stopped(signal.SIGTERM))

    flags = f"{FLAGS} --inference.weight-transport network --inference.weights-dir {project.folder}/received"
    with pytest.raises(Stopped):
        run(use_roles(project), flags, [unsteady(1), unsteady(2)], stop_after_step_2)
    assert project.checkpoints()[-1] < 4
    run(project, f"{flags} --ckpt.resume-step latest")
    assert trained(project) == trained(finished)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_deterministic_run_repeats_through_kills_of_the_server_and_the_trainer(tmp_path, model_of, command):
    def start(more=""):
        return command("rl", args=project.args(f"{LORA} {ROLES} --deterministic --max-steps 12 {more}"))

    project = use_roles(Project(tmp_path, model_of("llama")))
    start().succeeds()
    unbroken = trained(project)
    project.run.root.rename(tmp_path / "unbroken")
    rl = start()
    for step, module in ((2, "inference"), (5, "trainer")):
        wait_until(lambda: len(project.steps()) >= step)  # noqa: B023
        rl.family(module)[0].kill()
    assert rl.wait() and "Recovered" in rl.output and project.checkpoints()[-1] < 12
    start("--ckpt.resume-step latest").succeeds()
    assert trained(project) == unbroken and not audit(project.run.root).breaches


@pytest.mark.slow
def test_a_branch_can_give_a_role_an_adapter_but_cannot_take_one_away(copy, train, caplog):
    with pytest.raises(InputError, match=r"roles\.digits\.own_adapter: .*step_4 has an adapter for that role"):
        train(f"{LORA} --roles.letters.own-adapter --ckpt.resume-step latest --max-steps 5")
    parent, branch = copy.branch(4)
    more = "--roles.shared.own-adapter --roles.typo.own-adapter --max-steps 5 --eval.env [] --model.lora.merge false"
    train(f"{LORA} {ROLES} {more} {branch}")
    assert "no adapter for the role shared, so that starts as a copy" in caplog.text
    before, after = (tensors_in(each) for each in (parent.weights_at(4), copy.run.weights_at(5)))
    main = before[file := "adapter_model.safetensors"]
    for untrained in (file, f"roles/typo/{file}"):
        torch.testing.assert_close(after[untrained], main, atol=0, rtol=0)
    assert 0 < max((after[f"roles/shared/{file}"][name] - main[name]).abs().max() for name in main) < 0.011
    [finding] = [each for each in diagnose(copy.steps()) if each.title == UNUSED_ADAPTER]
    assert "has named typo, so" in finding.advice and not copy.steps()[-1]["update_skipped"]


@pytest.mark.slow
def test_a_server_that_ignores_the_updates_of_one_role_is_found_out(project, server, train):
    async def with_the_main_adapter(request, body, handler):
        if not (body or {}).get("lora_name", "").endswith("/digits") or "unload" in request.path:
            return await handler(request)
        main = Path(body["lora_path"]).parents[1]
        await server.server._on_engine(server.server._engine.adapters.load, body["lora_name"], str(main))
        return web.Response(text="Success")

    server.hook = with_the_main_adapter
    use_roles(project)
    with pytest.raises(TandemError, match=r"for the role digits at version .* it ignores updates"):
        train(f"{LORA} {ROLES} --eval.env [] --groups-per-step 1")


def test_a_loop_of_ones_own_trains_one_role_and_leaves_the_others(use):  # noqa: F811
    async def work(client):
        async def logprobs():
            replies = [(await client.sample("1", role=role, seed=0))[0] for role in ("letters", "digits", "")]
            for reply, scores in zip(replies, await client.score([each.to_sample(0) for each in replies]), strict=True):
                assert scores == pytest.approx(reply.logprobs, abs=1e-4)
            return replies[0], [each.logprobs for each in replies]

        reply, before = await logprobs()
        await client.forward_backward([reply.to_sample(1)])
        await client.optim_step()
        await client.save_weights_for_sampler()
        with pytest.raises(InputError, match="the role 'leters' has no table"):
            await client.sample("1", role="leters")
        return [a == pytest.approx(b, abs=1e-4) for a, b in zip(before, (await logprobs())[1], strict=True)]

    assert use(work, f"--model.lora.rank 4 {ROLES} --env [] --eval.env []") == [False, True, True]


@pytest.mark.slow
def test_weights_with_several_adapters_are_no_one_model(finished):
    last = finished.run.weights_at(4)
    with pytest.raises(InputError, match=r"model\.name: .* Name one, as .*roles/digits"):
        with_adapters_merged(finished.config(f"--model.name {last} --output-dir {finished.folder}/next"))
    config = finished.config(f"--model.name {last}/roles/digits --output-dir {finished.folder}/next")
    assert with_adapters_merged(config).model.name == f"{last}/roles/digits/merged"
    assert json.loads((last / "roles/digits/adapter_config.json").read_text())["r"] == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (ROLES, r"roles\.digits\.own_adapter: needs \[model\.lora\]"),
        ("--model.lora.rank 4 --roles.critic.own-adapter", "value model of PPO"),
        ("--model.lora.rank 4 --roles.a/b.own-adapter", "a folder of this name"),
        (f"--model.lora.rank 4 {ROLES}", "only an agent or a game"),
        ("--roles.a.own-adaptor", r"Did you mean roles\.NAME\.own_adapter"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(project, flags, message):
    with pytest.raises(InputError, match=message):
        project.config(flags)


def test_vllm_and_the_memory_estimate_make_room_for_each_adapter(project):
    one, three = (use_roles(project).config(f"{LORA} --plan.gpus 0 {roles}") for roles in ("", ROLES))
    assert "--max-loras=6" in serve_arguments(three, None, is_colocated=False)
    one, three = MemoryPlan(one), MemoryPlan(three)
    size = 2 * 4 * (2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 48))  # layers, rank, and each projection's two sides
    more = {name: three.trainer[name] - one.trainer[name] for name in ("weights", "gradients", "optimizer")}
    assert more == {"weights": 2 * size * 4, "gradients": 2 * size * 4, "optimizer": 2 * size * 8}
    assert three.server(1)["weights"] - one.server(1)["weights"] == 4 * size * 4
