"""The embedded server's engine for diffusion, a step at a time."""

import msgspec
import pytest
import torch

from inference.diffusion.backend import DiffusionBackend
from shared.modeling.diffusion.spec import denoising_of
from shared.rpc.trajectories import TrajectoryRequest
from tests.support.pipelines import make_pipeline


def submit(backend, config, prompt="a", n=3, *, for_evaluation=False, seed=0):
    denoising = denoising_of(config, for_evaluation=for_evaluation)
    backend.engine.waiting.extend(jobs := backend.jobs(TrajectoryRequest("", prompt, denoising, n, seed), None))
    return jobs


def finish(backend):
    while backend.engine.waiting or backend.engine.running:
        backend.engine.step()


@pytest.mark.parametrize("kind", ["sd"])
def test_groups_share_a_pass_and_each_encodes_its_prompt_and_takes_its_first_step_once(project, kind):
    backend, rows, prompts = DiffusionBackend(config := project.config(), None), [], []
    pipeline = backend.engine._pipeline
    pipeline.unet.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0]) // 2))
    pipeline.text_encoder.register_forward_pre_hook(lambda *_: prompts.append(1))
    submit(backend, config, "a")
    backend.engine.step()
    submit(backend, config, "b")
    finish(backend)
    assert rows == [1, 3 + 1, 6, 6, 3] and len(prompts) == 3  # with the empty one


def test_new_weights_take_over_between_two_steps_of_a_trajectory(project, tmp_path):
    config, results = project.config(), []
    for other in (None, make_pipeline(tmp_path / "other", seed=1)):
        backend = DiffusionBackend(config, None)
        [job] = submit(backend, config, n=1)
        backend.engine.step()
        if other:
            backend.engine.reload(str(other))
        finish(backend)
        results.append(job.latents)
    assert [torch.equal(*pair) for pair in zip(*results, strict=True)] == [True, True, False]


def test_evaluation_goes_before_rollouts_and_a_cancelled_job_is_dropped(project):
    backend = DiffusionBackend(config := project.config(), None)
    cancelled, rollout = submit(backend, config, n=2)
    [held_out] = submit(backend, config, n=1, for_evaluation=True)
    cancelled.finish_reason = "abort"
    assert [job for _ in range(8) for job in backend.engine.step()] == [held_out, rollout] and cancelled.step == 0


def test_a_request_that_the_pipeline_cannot_follow_is_refused(project):
    backend = DiffusionBackend(config := project.config(), None)
    with pytest.raises(ValueError, match="multiple of 2"):
        backend.jobs(TrajectoryRequest("", "", msgspec.structs.replace(denoising_of(config), height=15)), None)
