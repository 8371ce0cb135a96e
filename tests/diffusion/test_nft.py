"""DiffusionNFT against the paper's algorithm written out with diffusers alone, and in whole runs."""

import io
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from orchestrator.algorithms.nft import NFT
from orchestrator.rollouts.denoising import DenoisingPayload
from orchestrator.rollouts.generation import Sampling
from orchestrator.rollouts.rollout import Rollout
from shared.errors import InputError
from tandem.audit import audit
from tests.diffusion.test_numerics import PROMPTS, generate
from tests.diffusion.test_runs import LORA, assert_draws_what_was_evaluated
from tests.support.marks import exhaustive
from tests.support.pipelines import draw
from tests.support.project import ImageProject
from tests.support.ranks import on_ranks, whole
from tests.support.threads import orchestrate_here, single_world, trainer_thread, urls_flag
from trainer.learners import Learners

ADVANTAGES = [1.0, -0.5, 7.0, -1.5]
BETA, MAX_ADVANTAGE, KL_WEIGHT, DECAY = 0.4, 3.0, 0.6, 0.75
SETTINGS = (
    f"--nft.beta {BETA} --nft.max-advantage {MAX_ADVANTAGE} --trainer.loss.kl-weight {KL_WEIGHT} "
    f"--nft.old-decay {DECAY} --nft.old-decay-rate 1 --nft.timesteps 2 --trainer.optim.max-grad-norm 1e9"
)


def samples_of(config, trajectories):
    rollouts = [Rollout(DenoisingPayload.of("", each), "stop", 0.0) for each in trajectories]
    pairs = zip(rollouts, ADVANTAGES, strict=True)
    return [sample for each, own in pairs for sample in NFT(config).samples_of(replace(each, advantage=own))]


def second_step(world, config, samples):
    learner = Learners.load(config, world)[""]
    learner.forward_backward(samples, 1.0)
    learner.optim_step(3e-3)
    weights = {name: whole(each.detach()).clone() for name, each in learner.parameters.items()}
    learner.forward_backward(samples, 1.0)
    learner.finish_gradient()
    return weights, {name: whole(each.grad) for name, each in learner.parameters.items()}


def plain_loss(pipeline, models, prompt, clean, step, noise, advantage):
    """The paper's Algorithm 1 with its weighting, scaled as in its authors' code."""
    pipeline.scheduler.set_timesteps(4)
    timestep = pipeline.scheduler.timesteps[step]
    if hasattr(pipeline, "unet"):
        noisy, level = pipeline.scheduler.add_noise(clean, noise, timestep), pipeline.scheduler.alphas_cumprod[timestep]
        own, old, start = (model(noisy, timestep).sample for model in models)
        to_clean = lambda eps: (noisy - (1 - level).sqrt() * eps) / level.sqrt()  # noqa: E731
    else:
        t, (embeds, _, pooled, _) = timestep / 1000, pipeline.encode_prompt(prompt, None, None)
        noisy = (1 - t) * clean + t * noise
        own, old, start = (model(noisy, embeds.detach(), pooled.detach(), timestep[None]).sample for model in models)
        to_clean = lambda velocity: noisy - t * velocity  # noqa: E731
    positive, negative = (1 - BETA) * old + BETA * own, (1 + BETA) * old - BETA * own
    errors = [to_clean(each) - clean for each in (positive, negative)]
    losses = [(each**2 / each.abs().mean().item()).mean() for each in errors]
    r = 0.5 + 0.5 * np.clip(advantage / MAX_ADVANTAGE, -1, 1)
    policy = (r * losses[0] + (1 - r) * losses[1]) / BETA * MAX_ADVANTAGE
    return policy + KL_WEIGHT / 2 * ((own - start) ** 2).mean()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "ranks"), [("ddpm", 1), ("sd3", 1), pytest.param("sd3", 2, marks=exhaustive)])
def test_the_gradient_is_the_papers(tmp_path, project, server, pipeline_of, kind, ranks):
    config = ImageProject(tmp_path, pipeline_of(kind)).config(SETTINGS)
    trajectories = generate(server, config, Sampling(2, 1, 1, seed=3))
    samples = samples_of(config, trajectories)
    assert len({each.positions.tobytes() for each in samples}) > 1
    step = on_ranks(2, second_step, tmp_path, config, samples) if ranks > 1 else None
    weights, found = step or second_step(single_world(), config, samples)

    pipelines = [diffusers.DiffusionPipeline.from_pretrained(pipeline_of(kind)) for _ in range(3)]
    own, old, start = models = [getattr(each, "unet" if kind == "ddpm" else "transformer") for each in pipelines]
    own.load_state_dict(weights, strict=False)
    mixed = {name: DECAY * each + (1 - DECAY) * weights[name] for name, each in start.named_parameters()}
    old.load_state_dict(mixed, strict=False)
    for index, (trajectory, sample) in enumerate(zip(trajectories, samples, strict=True)):
        clean = torch.tensor(trajectory.latents)
        for level, seed in zip(sample.positions, sample.array("noise_seeds"), strict=True):
            noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(int(seed)))
            loss = plain_loss(pipelines[0], models, PROMPTS[index // 2], clean, level, noise, ADVANTAGES[index])
            (loss / 8).backward()
    expected = {name: each.grad for name, each in own.named_parameters()}
    largest = max(each.abs().max() for each in expected.values())
    torch.testing.assert_close(found, expected, atol=2e-4 * largest, rtol=1e-3)


def test_each_image_is_the_pipelines_own_from_its_own_noise_and_its_latent_is_the_last(project, server):
    config = project.config("--nft true")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(config.model.name)
    for seed, each in enumerate(generate(server, config, Sampling(2, 1, 1, seed=3), [""]), 3):
        pixels = np.asarray(Image.open(io.BytesIO(each.image)), int)
        assert abs(pixels - np.asarray(draw(pipeline, "", seed, 4, 1.0))).max() <= 1
        assert abs((each.latents[0].clip(-1, 1).transpose(1, 2, 0) + 1) * 127.5 - pixels).max() <= 0.51


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags"), [pytest.param("ddpm", "--trainer.optim.lr 1e-3", marks=exhaustive), ("sd3", LORA)]
)
def test_the_old_policy_samples_and_the_trained_one_is_evaluated_and_kept(project, train, kind, flags):
    """In float32 the check of the servers would refuse any weights but the old policy's."""
    train(f"{flags} --nft.old-decay-rate 1 --nft.old-decay 0.9 --max-steps 3 --eval.interval 2 --nft.timesteps 1")
    folder = project.run.weights_at(3)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder / "merged" if flags == LORA else folder)
    assert_draws_what_was_evaluated(project, pipeline, folder, 3)
    assert not audit(project.run.root).breaches and not project.run.sampler_weights.exists()


@pytest.mark.parametrize("kind", [pytest.param(each, marks=exhaustive) for each in ("wan", "kontext")])
def test_videos_and_edits_train_in_bfloat16_with_several_updates_and_resume(project, start_server, kind):
    flags = "--model.dtype bfloat16 --nft.timesteps 2 --nft.old-decay 0 --trainer.minibatches 2 --eval.env []"
    flags += f" {urls_flag(start_server(flags=flags))}"
    for more in ("--max-steps 1", "--max-steps 2 --ckpt.resume-step latest"):
        with trainer_thread(config := project.config(f"{flags} {more}")):
            orchestrate_here(config)
    assert [(line["tokens/computed"], line["update_skipped"]) for line in project.steps()] == [(2 * 4 * 2, 0)] * 2
    assert not audit(project.run.root).breaches


def test_the_old_policys_decay_follows_the_authors_schedules(project):
    default = project.config("--nft true").nft
    late = project.config("--nft.old-decay 0.999 --nft.old-decay-rate 0.0075 --nft.old-decay-start 75").nft
    assert [default.old_decay_at(step) for step in (1, 100, 900)] == pytest.approx([0.001, 0.1, 0.5])
    assert [late.old_decay_at(step) for step in (1, 75, 175, 900)] == pytest.approx([0, 0, 0.75, 0.999])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nft.timesteps 5", "nft.timesteps: there are only 4"),
        ("--nft.timestep-range [2,5]", "nft.timestep_range"),
        ("--nft.old-decay 0 --nft.old-decay-start 3", "nft.old_decay_start: has no effect"),
    ],
)
def test_settings_that_do_not_fit_are_refused(project, flags, message):
    with pytest.raises(InputError, match=message):
        project.config(flags)
