"""Whole runs of tiny pipelines, with real sockets."""

import asyncio
import json
import re
import signal
import time

import diffusers
import numpy as np
import peft
import pytest
from PIL import Image

from orchestrator.checkpoint import buffer_dataset
from orchestrator.monitor.report import write_report
from orchestrator.rollouts.generation import seed_for
from shared.errors import InputError, Stopped, TandemError
from shared.rpc import wire
from shared.runtime.layout import steps_in
from tandem.audit import audit
from tandem.evaluate import evaluate
from tandem.rollouts import Filters, show_rollouts
from tests.support.marks import exhaustive
from tests.support.pipelines import draw_as_the_manual_says
from tests.support.threads import orchestrate_here, trainer_thread, urls_flag

LORA = "--model.lora.rank 2 --model.lora.alpha 12 --trainer.optim.lr 5e-2"


def evaluated(project, step):
    return np.asarray(Image.open(project.run.eval_images / f"step_{step}" / "letters_0_0.png"), int)


def assert_draws_what_was_evaluated(project, pipeline, folder, step):
    first = json.loads((project.run.eval_images / f"step_{step}" / "index.json").read_text())[0]
    image = np.asarray(draw_as_the_manual_says(pipeline, folder, first["prompt"], first["seed"]), int)
    assert abs(image - evaluated(project, step)).max() <= 1 < abs(image - evaluated(project, 0)).max()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddpm", "ddim-unusual", "sd", "sd3", "flux-distilled"])
def test_a_run_stays_on_policy_and_diffusers_opens_its_result(project, train, kind, tmp_path):
    train("--buffer.max-staleness 0 --max-steps 2 --diffusion.eval-steps 6")
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-5
    assert [line["tokens/computed"] for line in project.steps()] == [2 * (1 + 4)] * 2  # a group shares its first step
    assert not audit(project.run.root).breaches
    assert not any(path.is_symlink() for path in project.run.weights_at(2).rglob("*"))
    moved = project.run.weights_at(2).rename(tmp_path / "moved")
    assert_draws_what_was_evaluated(project, diffusers.DiffusionPipeline.from_pretrained(moved), moved, 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sd3"])
def test_in_bfloat16_both_sides_compute_the_same_from_the_same_batch(project, start_server, kind):
    flags = "--model.dtype bfloat16 --diffusion.batch-size 1 --diffusion.micro-batch-size 1 --buffer.max-staleness 0"
    config = project.config(f"{flags} {urls_flag(start_server(flags=flags))} --max-steps 2 --eval.env []")
    with trainer_thread(config):
        orchestrate_here(config)
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddpm", "sd", "sd3", "flux"])
def test_lora_syncs_only_the_adapter_and_diffusers_opens_it(project, train, server, kind):
    train(f"{LORA} --buffer.max-staleness 0 --max-steps 2 --trainer.loss.kl-weight 0.01")
    assert not server.bodies("/collective_rpc") and max(line["logprob_gap/mean"] for line in project.steps()) < 1e-5
    assert project.steps()[0]["kl/mean"] < 1e-10 < 1e-7 < project.steps()[1]["kl/mean"]
    pipeline, folder = (
        diffusers.DiffusionPipeline.from_pretrained(project.config().model.name),
        project.run.weights_at(2),
    )
    if kind == "ddpm":
        peft.PeftModel.from_pretrained(pipeline.unet, folder)
    else:
        pipeline.load_lora_weights(folder)
    scheduler = diffusers.DDIMScheduler if hasattr(pipeline, "unet") else diffusers.FlowMatchEulerDiscreteScheduler
    pipeline.scheduler = scheduler.from_pretrained(folder, subfolder="scheduler")
    for each in (pipeline, diffusers.DiffusionPipeline.from_pretrained(folder / "merged")):
        assert_draws_what_was_evaluated(project, each, folder, 2)


@pytest.mark.slow
def test_the_reward_rises_on_a_fleet_and_eval_repeats_it(project, start_server):
    servers = [start_server(), start_server()]
    config = project.config(f"{urls_flag(*servers)} --max-steps 8 --eval.interval 8 --eval.group-size 2 --group-size 8")
    with trainer_thread(config):
        orchestrate_here(config)
    before, after = (line["eval/letters/reward"] for line in project.evals())
    assert after > before + 0.02 and {row["server"] for row in project.rollouts()} == {each.url for each in servers}
    assert max(line["staleness/max"] for line in project.steps()) == 1 and not audit(project.run.root).breaches
    assert asyncio.run(evaluate(config, project.run.weights_at(8)))["eval/letters/reward"] == pytest.approx(
        after, abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--inference.colocate", "--trainer.simulate.step-seconds 0.01 --trainer.simulate.sync-seconds 0"]
)
def test_colocated_and_simulated_runs_take_the_same_loop(project, server, train, flags):
    orchestrate_here(project.config(f"{urls_flag(server)} {flags}")) if "simulate" in flags else train(flags)
    assert len(project.groups()) == 8 and not audit(project.run.root).breaches


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sd"])
@pytest.mark.parametrize("flags", ["", LORA])
def test_weights_can_travel_over_the_network(project, start_server, kind, flags):
    server = start_server(flags=(network := "--inference.weight-transport network"))
    config = project.config(f"{network} {flags} {urls_flag(server)} --buffer.max-staleness 0 --max-steps 2")
    with trainer_thread(config):
        orchestrate_here(config)
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-5
    assert str(project.run.root) not in json.dumps(server.calls)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sd3"])
def test_a_batch_and_even_a_trajectory_may_be_larger_than_a_message(project, train, kind, monkeypatch, tmp_path):
    flags = "--buffer.max-staleness 0 --max-steps 1 --diffusion.stochastic-steps 4 --eval.env []"
    train(f"{flags} --output-dir {tmp_path}/whole")
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 80_000)  # a prompt's embedding has 35,000
    monkeypatch.setattr("orchestrator.rollouts.denoising.MAX_LATENT_BYTES", 3 * 1024)
    train(flags)
    [step], whole = project.steps(), json.loads((tmp_path / "whole/metrics.jsonl").read_text())
    assert step["tokens/trained"] == 32 and step["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-3)


@pytest.mark.slow
def test_a_server_that_ignores_updates_is_found_out(project, start_server):
    async def hook(request, body, handler):
        from aiohttp import web

        return web.json_response({}) if request.path == "/collective_rpc" else await handler(request)

    config = project.config(urls_flag(start_server(hook)))
    with pytest.raises(TandemError, match="ignores updates"), trainer_thread(config):
        orchestrate_here(config)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sd"])
@pytest.mark.parametrize("change", ["", "--diffusion.guidance 2"])
def test_saved_trajectories_are_trained_unless_the_settings_changed(project, train, server, kind, change):
    async def stop_with_a_full_buffer(teardown):
        while len(project.steps()) < 1 or len(server.group_requests()) < 8:
            await asyncio.sleep(0.01)
        teardown.fail(Stopped(signal.SIGTERM))

    flags = "--max-steps 6 --buffer.max-staleness 3 --eval.env []"
    with pytest.raises(Stopped):
        train(flags, stop_with_a_full_buffer)
    saved = buffer_dataset.load(project.run.checkpoint_at(project.checkpoints()[-1]) / "buffer")
    finished = {group.id: group for group in saved.pending.values() if group.rollouts}
    assert finished
    for group in finished.values():  # its prompt is stored once
        assert len({id(each.payload.attachments["conditioning"].data) for each in group.rollouts}) == 1
    train(f"{flags} --ckpt.resume-step latest {change}")
    outcomes = {row["outcome"] for row in project.rollouts() if row["group_id"] in finished}
    assert outcomes == {"expired" if change else "trained"} and not audit(project.run.root).breaches


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=exhaustive)])
def test_a_kill_repeats_no_saved_trajectory(project, command, train, server, ranks):
    flags = "--buffer.max-staleness 4 --eval.env [] --ckpt.interval 1 --ckpt.keep 2 --diffusion.micro-batch-size 1"
    rl = command("rl", f"{flags} --max-steps 10000 --trainer.ranks {ranks}")

    def finished():
        folder = project.run.checkpoint_at(project.checkpoints()[-1]) / "buffer"
        return {group.id for group in buffer_dataset.load(folder).pending.values() if group.rollouts}

    rl.wait_for("Saved ")
    while True:  # frozen while we look, so that the kill finds what we found
        [orchestrator] = rl.family("orchestrator")
        orchestrator.suspend()
        if saved := finished():
            break
        orchestrator.resume()
        time.sleep(0.2)
    rl.kill_all()
    rl.assert_all_gone()
    train(f"{flags} --ckpt.resume-step latest --max-steps {project.checkpoints()[-1] + 6}")
    assert not {seed_for(0, number) for number in saved} & {body["seed"] for body in server.group_requests()}
    assert saved <= {row["group_id"] for row in project.groups()} and not audit(project.run.root).breaches


@pytest.mark.slow
def test_the_report_and_the_rollouts_command_show_the_pictures(project, train, tmp_path, capsys):
    project.write_data("test.jsonl", [{"prompt": "<script>b</script>"}, {"prompt": "c"}])
    train()
    write_report([project.run.root], project.run.report)
    page = project.run.report.read_text().partition("<body>")[2]
    assert re.findall(r"<th>Step (\d)", page) == ["0", "2", "4"] and "<script>b" not in page
    assert page.count('<img src="data:image/png') == 2 * 3 + 2 * 8 and "Best samples" in page
    best = max(project.rollouts(), key=lambda row: row["reward"])
    show_rollouts(project.run.root, Filters(min_reward=best["reward"]), 0, tmp_path / "out")
    [file] = (tmp_path / "out").iterdir()
    assert np.asarray(Image.open(file))[..., 0].mean() / 255 == pytest.approx(best["reward"])
    assert "Wrote 1 images" in capsys.readouterr().out
    with pytest.raises(InputError, match="cannot write"):
        show_rollouts(project.run.root, Filters(), 0, file)


@pytest.mark.slow
def test_the_run_folder_grows_within_its_bound(project, train):
    train("--max-steps 12 --eval.interval 1 --diffusion.max-images-gb 6e-5")
    for folder, first in ((project.run.train_images, 1), (project.run.eval_images, 0)):
        steps = list(steps_in(folder))
        assert sum(path.stat().st_size for path in folder.rglob("*.*")) <= 30_000
        assert (steps[0], steps[-1]) == (first, 12) and 2 < len(steps) < 12
    assert {each["name"] for row in project.rollouts() for each in row["arrays"] + row["attachments"]} == {
        "logprobs",
        "seed",
        "denoising",
    }
    train("--max-steps 12 --ckpt.resume-step 4 --max-steps 5")
    assert max(steps_in(project.run.train_images)) == max(steps_in(project.run.eval_images)) == 5
