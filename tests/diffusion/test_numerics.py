"""Sampler and trainer against each other, and against diffusers and the formulas with nothing of Tandem's."""

import asyncio
import io
import math

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from orchestrator.rollouts.denoising import DenoisingPayload
from orchestrator.rollouts.generation import Sampling
from orchestrator.servers.diffusion import DiffusionEngine
from shared.rpc.samples import Sample
from tests.support.pipelines import GUIDANCE, KINDS, draw
from tests.support.project import ImageProject
from tests.support.ranks import on_ranks, whole
from tests.support.threads import ServerThread, single_world
from trainer.diffusion.packing import pack
from trainer.learner import Learner

PROMPTS, ADVANTAGES = ["a cab", "12 bad"], [1.0, -0.5, 0.0, 2.0, -1.5, 0.3]
NO_CLIP = "--trainer.optim.max-grad-norm 1e9 --trainer.loss.clip-low 0.9 --trainer.loss.clip-high 9"


def generate(server, config, sampling, prompts=PROMPTS):
    async def main():
        engine = DiffusionEngine(server.url, config)
        groups = await asyncio.gather(*(engine.generate_images(each, sampling, adapter=None) for each in prompts))
        await engine.close()
        return [each for group in groups for each in group]

    return asyncio.run(main())


def samples_of(trajectories):
    payloads = [DenoisingPayload.of("", each) for each in trajectories]
    pairs = zip(payloads, ADVANTAGES, strict=True)
    return [
        sample for each, advantage in pairs for sample in each.to_samples(np.full(each.size, advantage, np.float32))
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_with_no_noise_the_image_is_the_pipelines_own(project, start_server, kind):
    server = start_server(flags="--deterministic")  # or a pixel could depend on when the other request arrives
    config = project.config("--diffusion.eval-steps 5")  # it divides 1,000, so diffusers' DDIM lands on each timestep
    pipeline = diffusers.DiffusionPipeline.from_pretrained(config.model.name)
    ours = generate(server, config, Sampling(2, 0, 1, seed=7))
    theirs = [draw(pipeline, prompt, seed, 5, GUIDANCE[kind]) for prompt in PROMPTS for seed in (7, 8)]
    for trajectory, expected in zip(ours, theirs, strict=True):
        difference = np.asarray(Image.open(io.BytesIO(trajectory.image)), int) - np.asarray(expected, int)
        assert abs(difference).max() <= 1 and abs(difference).mean() < 0.02 and np.asarray(expected).std() > 5
    assert len({each.image for each in ours}) == (2 if kind.startswith("dd") else 4)


@pytest.mark.parametrize("kind", KINDS)
def test_on_policy_the_trainer_gives_the_samplers_logprobs(project, server, kind):
    config = project.config("--diffusion.stochastic-steps 4 --diffusion.micro-batch-size 3")
    trajectories = generate(server, config, Sampling(3, 1, 1, seed=0))
    assert {each.size for each in trajectories} == {3 if kind.startswith("dd") else 4}  # DDIM's last step has no noise
    assert len({each.latents[0].tobytes() for each in trajectories[:3]}) == 1
    assert len({each.latents[1].tobytes() for each in trajectories[:3]}) == 3
    policy = Learner(config, single_world()).policy
    samples = samples_of(trajectories)
    assert not any(map(policy.fault_in, samples))
    for batch in policy.pack(samples):
        expected = torch.tensor([each.logprobs[0] for each in batch.samples])
        torch.testing.assert_close(policy(batch, 1.0).logprobs, expected, atol=1e-4, rtol=0)


def test_a_trajectory_does_not_depend_on_its_batch(project, start_server):
    config, sampling = project.config(), Sampling(3, 1, 1, seed=5)
    alone = generate(start_server(flags="--diffusion.batch-size 1"), config, sampling, PROMPTS[:1])
    for ours, theirs in zip(alone, generate(start_server(), config, sampling)[:3], strict=True):
        np.testing.assert_allclose(ours.latents, theirs.latents, atol=1e-4)


def plain_gaussian(pipeline, prompt, latent, step, guidance, noise=0.7, steps=4):
    """From the papers' formulas, one latent at a time."""
    if hasattr(pipeline, "unet"):
        timestep, alphas = 751 - 250 * step, pipeline.scheduler.alphas_cumprod
        embeds = pipeline.encode_prompt(prompt, "cpu", 1, True)
        prompted, empty = (pipeline.unet(latent, timestep, each.detach()).sample for each in embeds)
        eps, now, then = empty + guidance * (prompted - empty), alphas[timestep], alphas[timestep - 250]
        deviation = noise * ((1 - then) / (1 - now) * (1 - now / then)).sqrt()
        clean = (latent - (1 - now).sqrt() * eps) / now.sqrt()
        return then.sqrt() * clean + (1 - then - deviation**2).sqrt() * eps, deviation
    pipeline.scheduler.set_timesteps(steps)
    levels = pipeline.scheduler.sigmas
    s, d = levels[step], levels[step + 1] - levels[step]
    embeds = [each.detach() for each in pipeline.encode_prompt(prompt, None, None)]
    prompted, empty = (
        pipeline.transformer(latent, embeds[row], embeds[row + 2], 1000 * s[None]).sample for row in (0, 1)
    )
    u, g = empty + guidance * (prompted - empty), noise * (s / (1 - (levels[1] if step == 0 else s))).sqrt()
    return latent * (1 + g**2 * d / (2 * s)) + u * (1 + g**2 * (1 - s) / (2 * s)) * d, g * (-d).sqrt()


def gradients(world, configs, calls):
    results = {}
    for name, config in configs.items():
        learner = Learner(config, world)
        for call in calls[name[0]]:
            learner.forward_backward(call, 1.0)
        learner.finish_gradient()
        results[name] = {name: whole(each.grad) for name, each in learner.parameters.items()}
    return results


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_gradient_is_that_of_a_plain_loop(tmp_path, pipeline_of, ranks):
    settings = ["--diffusion.micro-batch-size 2 --trainer.activation-checkpointing", "--trainer.packing flat"]
    configs, calls, expected = {}, {}, {}
    for kind in ("sd", "sd3"):
        project = ImageProject(tmp_path, pipeline_of(kind), 3.0)
        configs |= {(kind, each): project.config(f"{NO_CLIP} --diffusion.noise 0.7 {each}") for each in settings}
        server = ServerThread(config := configs[kind, settings[0]]).start()
        trajectories = generate(server, config, Sampling(3, 1, 1, seed=0))
        server.stop()
        for each in trajectories:  # as if the sampler were behind
            object.__setattr__(each, "logprobs", each.logprobs + np.float32([0.1, -0.2]))
        samples = samples_of(trajectories)
        calls[kind] = [samples[:1], samples[1:]]
        pipeline = diffusers.DiffusionPipeline.from_pretrained(pipeline_of(kind))
        for index, (each, advantage) in enumerate(zip(trajectories, ADVANTAGES, strict=True)):
            latents = torch.tensor(each.latents)[:, None]
            for step in range(2):
                gaussian = plain_gaussian(pipeline, PROMPTS[index // 3], latents[step], step, 3.0)
                logprob = torch.distributions.Normal(*gaussian).log_prob(latents[step + 1]).mean()
                assert logprob.item() == pytest.approx(each.logprobs[step] - [0.1, -0.2][step], abs=1e-4)
                (-advantage * (logprob - each.logprobs[step]).exp() / 12).backward()
        model = pipeline.unet if kind == "sd" else pipeline.transformer
        expected[kind] = {name: each.grad for name, each in model.named_parameters()}
    found = on_ranks(2, gradients, tmp_path, configs, calls) if ranks > 1 else gradients(single_world(), configs, calls)
    for (kind, _), gradient in found.items():
        largest = max(each.abs().max() for each in expected[kind].values())
        torch.testing.assert_close(gradient, expected[kind], atol=1e-4 * largest, rtol=1e-3)


def test_the_kl_penalty_is_that_between_the_two_gaussians(project, server):
    config = project.config("--trainer.loss.kl-weight 0.5")
    samples = samples_of(generate(server, config, Sampling(3, 1, 1, seed=0)))
    learner = Learner(config, single_world())

    def means():
        with torch.no_grad():
            return torch.cat([learner.policy(batch, 1.0).means for batch in learner.policy.pack(samples)])

    before = means()
    learner.forward_backward(samples, 1.0)
    assert learner.optim_step(1e-2)["kl/mean"] < 1e-10
    expected = torch.distributions.kl_divergence(*(torch.distributions.Normal(each, 1) for each in (means(), before)))
    learner.forward_backward(samples, 1.0)
    assert (
        learner.optim_step(0)["kl/mean"] == pytest.approx(expected.mean().item(), rel=1e-3) and expected.mean() > 1e-4
    )


@given(
    st.lists(st.tuples(*[st.integers(0, 2)] * 2, st.integers(1, 4)), max_size=12), st.integers(1, 5), st.integers(1, 4)
)
def test_packing_trains_each_step_once_and_computes_each_state_once(rollouts, max_states, ranks):
    samples, actions = [], []
    for number, (prompt, start, length) in enumerate(rollouts):
        latents = np.float32([start, *(10 * (number + 1) + step for step in range(length))])
        samples.append(Sample.of([], range(length), latents[1:], 1.0))
        samples[-1].arrays["latents"], samples[-1].conditioning = latents.tobytes(), bytes([prompt])
        actions += [(bytes([prompt]), step, latents[step], latents[step + 1]) for step in range(length)]
    passes, found = pack(samples, max_states, ranks), []
    for each in passes:
        for (sample, result, _), source in zip(each.actions, each.sources, strict=True):
            state = each.states[source]
            found.append((state.conditioning, state.step, *np.frombuffer(bytes(state.latent) + bytes(result), "<f4")))
            assert sample.logprobs.tolist() == [found[-1][3]]
    num_states = len({action[:3] for action in actions})
    assert sorted(found) == sorted(actions) and sum(each.size for each in passes if each.samples) == num_states
    assert all(1 <= each.size <= max_states for each in passes)
    assert len(passes) == math.ceil(num_states / max_states / ranks) * ranks
