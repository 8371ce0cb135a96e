"""A server as a teacher, and prompts with images."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.contract.conftest import LONG, VLLM, serving
from tests.support import vision
from tests.support.models import load_reference, reference_logprobs
from tests.support.project import Project
from tests.support.threads import ServerThread, orchestrate_here, trainer_thread, urls_flag
from tests.vision.test_runs import first_sequences

pytestmark = pytest.mark.slow


def test_a_teachers_scores_are_the_models_own_at_temperature_1(project, model, backend):
    student = ServerThread(project.config(LONG)).start()
    with serving(project, backend) as teacher:
        flags = f'{LONG} {urls_flag(student)} --teacher.urls ["{teacher.url}"] --sampling.temperature 0.7'
        with trainer_thread(config := project.config(f"{flags} --max-steps 2 --eval.env []")):
            orchestrate_here(config)
    student.stop()

    reference = load_reference(model)
    for row in project.rollouts():  # the second step's prompts are in the server's cache
        own = reference_logprobs(reference, row["prompt_ids"], row["completion_ids"]).detach()
        np.testing.assert_allclose(np.frombuffer(row["arrays"][0]["data"], np.float32), own, atol=1e-3)


def has_torchvision():
    finds_it = "import importlib.util; assert importlib.util.find_spec('torchvision')"
    return subprocess.run([Path(VLLM).with_name("python"), "-c", finds_it], capture_output=True).returncode == 0


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_vl"])
def test_with_images_the_gap_stays_small_through_large_updates(tmp_path, vlm_of, backend, kind):
    if kind == "qwen2_vl" and "vllm" in backend and not has_torchvision():
        pytest.skip("vLLM needs torchvision for this family, and its CPU build comes without")
    project = Project(tmp_path, vlm_of(kind))
    project.rows = vision.give_pictures(project)
    flags = "--buffer.max-staleness 0 --trainer.optim.lr 0.01 --groups-per-step 8 --max-steps 3 --eval.env []"
    with serving(project, backend) as server:
        config = project.config(f"{LONG} {flags} {urls_flag(server)}")
        with trainer_thread(config):
            orchestrate_here(config)

    assert max(step["logprob_gap/mean"] for step in project.steps()) < 1e-3
    assert not project.rollouts("failed")
    model = vision.load_whole(config.model.name)
    for _, sequence, images in list(first_sequences(project))[::4]:
        with torch.no_grad():
            own = vision.reference_logprobs(model, sequence["token_ids"], sequence["positions"], images)
        np.testing.assert_allclose(sequence["logprobs"], own, atol=1e-3)
