"""Moving averages of the weights, against their formulas applied to the weights of each step."""

from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from orchestrator.rollouts.generation import Sampling
from tests.diffusion.test_nft import samples_of
from tests.diffusion.test_numerics import generate
from tests.diffusion.test_runs import LORA, assert_draws_what_was_evaluated
from tests.support.marks import exhaustive
from tests.support.project import ImageProject, Project
from tests.support.ranks import on_ranks, whole
from tests.support.threads import orchestrate_here, single_world, trainer_thread, urls_flag
from trainer import state
from trainer.learner import policy_class
from trainer.learners import Learners

pytestmark = pytest.mark.slow

DECAY = 0.2  # the warm-up reaches it at the third step


@pytest.fixture
def project(tmp_path, pipeline_of, model_of, kind):
    return Project(tmp_path, model_of(kind)) if kind == "llama" else ImageProject(tmp_path, pipeline_of(kind))


def averaged(steps, decays):
    average = steps[0]
    for weights, decay in zip(steps[1:], decays, strict=True):
        average = {name: decay * each + (1 - decay) * weights[name] for name, each in average.items()}
    return average


def ema_of(steps):
    return averaged(steps, [min(DECAY, (1 + n) / (10 + n)) for n in range(len(steps) - 1)])


def weights_in(folder):
    [file] = [*folder.glob("adapter_model.safetensors")] or [
        *folder.glob("unet/*.safetensors"),
        *folder.glob("model.s*"),
    ]
    return load_file(file)


def train_and_export(world, config, samples):
    """With a new trainer, from a saved state, after the second step."""
    learners, steps, folder = Learners.load(config, world), [], config.output_dir
    for step in range(4):
        if step:
            learners.forward_backward(samples, 1.0)
            learners.optim_step(1e-2)
        steps.append({name: whole(each.detach()).clone() for name, each in learners[""].parameters.items()})
        if step == 2:
            state.Snapshot(learners, folder / "state").write()
            state.load(learners := Learners.load(config, world), folder / "state")
    for name in ("result", "sampler"):
        with learners.exporter(is_result=name == "result") as exporter:
            write = exporter.export(folder / name)
        write()
    return steps


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=exhaustive)])
@pytest.mark.parametrize("flags", ["", LORA], ids=["full", "lora"])
def test_both_averages_survive_a_checkpoint_and_are_exported(project, server, tmp_path, ranks, flags):
    config = project.config(f"{flags} --trainer.ema-decay {DECAY} --nft.old-decay 0.7 --nft.old-decay-rate 0.3")
    samples = samples_of(config, generate(server, config, Sampling(2, 1, 1, seed=0)))
    if ranks > 1:
        steps = on_ranks(2, train_and_export, tmp_path, config, samples)
    else:
        steps = train_and_export(single_world(), config, samples)
    for name, expected in {"result": ema_of(steps), "sampler": averaged(steps, [0.3, 0.6, 0.7])}.items():
        found = {
            key.removeprefix("base_model.model."): each for key, each in weights_in(config.output_dir / name).items()
        }
        expected = {key.replace(".default.", "."): each for key, each in expected.items()}
        torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "flags", "num_servers"),
    [
        ("ddpm", "--deterministic", 1),
        ("ddpm", "--inference.weight-transport network --deterministic", 1),
        ("ddpm", f"{LORA} --buffer.max-staleness 0", 2),
        ("ddpm", "--inference.colocate --buffer.max-staleness 0 --deterministic", 1),
        ("llama", "--deterministic", 1),
    ],
)
def test_the_average_is_evaluated_and_kept_and_never_samples(project, start_server, tmp_path, kind, flags, num_servers):
    def run(more):
        config = project.config(f"{flags} {urls} --ckpt.interval 1 --eval.interval 1 {more}")
        with trainer_thread(config):
            orchestrate_here(config)

    urls = urls_flag(*(start_server(flags=flags) for _ in range(num_servers)))
    run(f"--max-steps 3 --trainer.ema-decay {DECAY} --ckpt.keep 2")
    run(f"--max-steps 3 --trainer.ema-decay {DECAY} --ckpt.resume-step 2")
    folder, checkpoint = project.run.weights_at(3), project.run.checkpoint_at(3)
    assert [line["step"] for line in project.evals()] == [0, 1, 2, 3]
    if kind != "llama":
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder / "merged" if LORA in flags else folder)
        assert_draws_what_was_evaluated(project, pipeline, folder, 3)
    for name in ("average", "trained"):
        policy = policy_class(project.config()).load(project.config(flags), single_world())
        state.load_weights(policy, checkpoint / "trainer", ema=name == "average")
        policy.exporter.export(tmp_path / name)()
    torch.testing.assert_close(weights_in(tmp_path / "average"), weights_in(folder), atol=0, rtol=0)
    if "--deterministic" not in flags:
        return np.testing.assert_array_less([line["logprob_gap/mean"] for line in project.steps()], 1e-6)

    run(f"--max-steps 3 --output-dir {tmp_path}/plain --ckpt.keep-weights-every 1 --eval.env []")
    steps = [weights_in(tmp_path / f"plain/weights/step_{step}") for step in (1, 2, 3)]
    torch.testing.assert_close(weights_in(tmp_path / "trained"), steps[-1], atol=0, rtol=0)
    expected, found = ema_of([weights_in(Path(project.config().model.name)), *steps]), weights_in(folder)
    torch.testing.assert_close({name: found[name] for name in expected}, expected, atol=1e-6, rtol=0)


@pytest.mark.exhaustive
def test_export_gives_the_average_and_a_resume_without_it_samples_with_the_trained_weights(
    project, train, command, tmp_path
):
    train("--max-steps 2 --trainer.ema-decay 0.9 --buffer.max-staleness 0")
    for name, flags in {"average": [], "trained": ["--no-ema"]}.items():
        command("tandem", args=["export", str(project.run.checkpoint_at(2)), str(tmp_path / name), *flags]).succeeds()
    average, trained = weights_in(tmp_path / "average"), weights_in(tmp_path / "trained")
    torch.testing.assert_close(average, weights_in(project.run.weights_at(2)), atol=0, rtol=0)
    assert not torch.equal(average["conv_out.weight"], trained["conv_out.weight"])
    train("--max-steps 3 --buffer.max-staleness 0 --ckpt.resume-step latest")
    assert project.steps()[-1]["logprob_gap/mean"] < 1e-6
