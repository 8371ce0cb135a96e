"""Whole runs with images in the prompts, held to what transformers alone makes of the same pixels."""

import base64
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from orchestrator.checkpoint import buffer_dataset
from orchestrator.monitor.report import write_report
from orchestrator.rollouts.records import from_record
from orchestrator.rollouts.tokens import images_in
from shared.modeling.vision import layout
from shared.modeling.vision.encoder import ImageEncoder
from shared.modeling.vision.files import decode
from tandem.audit import audit
from tests.support import vision
from tests.support.project import Project
from tests.support.threads import ServerThread, orchestrate_here, trainer_thread, urls_flag

ON_POLICY = "--buffer.max-staleness 0 --max-steps 2 --groups-per-step 8"


@pytest.fixture
def project(tmp_path, vlm_of, request):
    project = Project(tmp_path, vlm_of(getattr(request, "param", "qwen2_vl")))
    project.rows = vision.give_pictures(project)
    project.config_path.write_text(project.config_path.read_text().replace("seq_len = 64", "seq_len = 256"))
    return project


def first_sequences(project):
    """Of step 1, but those in which the model wrote an image's token, which transformers would refuse."""
    image_token = vision.AutoConfig.from_pretrained(project.config().model.name).image_token_id
    for row in project.rollouts("trained"):
        sequence = row["sequences"][0]
        if row["step"] == 1 and all(sequence["token_ids"][each] != image_token for each in sequence["positions"]):
            yield row, sequence, vision.images_of(project, project.rows[row["problem_id"]])


def test_every_family_that_is_shown_images_is_tested():
    assert set(vision.FAMILIES) == set(layout.FAMILIES)


@pytest.mark.slow
@pytest.mark.parametrize("project", vision.FAMILIES, indirect=True)
def test_server_and_trainer_both_give_the_whole_models_own_log_probabilities(project, train, caplog):
    train(ON_POLICY)

    model = vision.load_whole(project.config().model.name)
    seen = {row["problem_id"]: (sequence, images) for row, sequence, images in first_sequences(project)}
    assert len(seen) == 8
    for sequence, images in seen.values():
        with torch.no_grad():
            own = vision.reference_logprobs(model, sequence["token_ids"], sequence["positions"], images)
        np.testing.assert_allclose(sequence["logprobs"], own, atol=1e-4)
    assert all(step["logprob_gap/mean"] < 1e-5 and step["grad_norm"] > 0 for step in project.steps())
    assert "one rollout at a time" not in caplog.text

    before, after = model.state_dict(), vision.load_whole(project.run.weights_at(2)).state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and not [name for name in changed if re.search("visual|vision_model|connector", name)]
    names = [
        load_file(folder / "model.safetensors").keys() for folder in (project.run.weights_at(2), model_of(project))
    ]
    assert names[0] >= names[1] and names[0] - names[1] <= {"lm_head.weight"}


def model_of(project):
    return project.folder / project.config().model.name


@pytest.mark.slow
def test_an_image_is_encoded_by_one_side_once_and_other_images_share_nothing(project, train, monkeypatch):
    encoded, run_tower = [], ImageEncoder._run_tower
    monkeypatch.setattr(ImageEncoder, "_run_tower", lambda *args: encoded.append(args) or run_tower(*args))
    train(f"{ON_POLICY} --trainer.loss.kl-weight 0.1 --sampling.max-tokens 1")

    assert len(encoded) == len({image for _, image in encoded}) == 7
    prompts = {row["problem_id"]: tuple(row["prompt_ids"]) for row in project.rollouts() if row["step"] == 1}
    assert len({prompts[number] for number in range(6)}) == 1
    assert project.steps()[0]["tokens/computed"] == sum(map(len, prompts.values()))
    assert project.steps()[0]["kl/mean"] < 1e-9


def test_images_survive_a_checkpoint_and_the_report_shows_them(project, train, tmp_path):
    train("--max-steps 3 --trainer.optim.lr 0 --model.lora")
    saved = buffer_dataset.load(project.run.checkpoint_at(2) / "buffer")
    groups = [group for group in saved.pending.values() if group.rollouts]
    for group in groups:
        images = vision.images_of(project, project.rows[group.draw.problem_id])
        assert [list(images_in(each.payload)) for each in group.rollouts] == [images] * 4

    write_report([project.run.root], tmp_path / "report.html")
    shown = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', (tmp_path / "report.html").read_text())
    assert shown and {decode(base64.b64decode(each)).size for each in shown} <= {(24, 16), (12, 40)}
    assert not audit(project.run.root).breaches


@pytest.mark.slow
def test_buffered_groups_train_on_their_own_images_after_a_resume(project, train, server):
    flags = "--max-steps 3 --trainer.optim.lr 0 --deterministic --ckpt.interval 1"
    config = project.config(flags)
    server = ServerThread(config).start()  # this mode has the buffer full at each checkpoint
    for more in ("", "--max-steps 2 --ckpt.resume-step 1"):
        server.calls.clear()
        with trainer_thread(config := project.config(f"{flags} {urls_flag(server)} {more}")):
            orchestrate_here(config)
        for number in range(6):
            (project.folder / f"{number}.png").write_bytes(vision.picture(50 + number))
    server.stop()

    assert not [body for body in server.bodies("/inference/v1/generate") if body["sampling_params"]["n"] > 1]
    assert project.steps()[1]["logprob_gap/mean"] < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("project", ["idefics3", "qwen3_vl", "qwen3_5"], indirect=True)
def test_an_adapter_and_further_turns_keep_the_gap_closed(project, train):
    (project.folder / "game.py").write_text(
        "class Game:\n    def reset(self, prompt):\n        return prompt\n"
        "    def step(self, reply):\n        return 'a <image>', 0\n"
    )
    project.configure(environment="game.py:Game", max_turns=2)
    train(f"{ON_POLICY} --groups-per-step 4 --model.lora --sampling.max-tokens 24 --trainer.optim.lr 1e-2")

    assert any(row["num_turns"] == 2 for row in project.rollouts("trained"))
    assert all(step["logprob_gap/mean"] < 1e-5 and step["grad_norm"] > 0 for step in project.steps())
    assert vision.load_whole(project.run.weights_at(2) / "merged")


@pytest.mark.slow
@pytest.mark.parametrize("project", ["idefics3", "qwen2_5_vl"], indirect=True)
def test_supervised_training_has_the_whole_models_own_loss(project):
    for number, reply in enumerate(["b", "bca"]):  # these differ only after their first prompt
        turns = zip(["user", "assistant"] * 2, ["<image>a", reply, "c<image>", "1"], strict=True)
        messages = [{"role": role, "content": text} for role, text in turns]
        project.rows[number] = {"messages": messages, "image": ["0.png", "tall.jpg"]}
    project.write_data("train.jsonl", project.rows)
    with trainer_thread(config := project.config(f"--supervised {ON_POLICY}")):
        orchestrate_here(config)

    model = vision.load_whole(config.model.name)
    own = [
        vision.reference_logprobs(model, each["token_ids"], each["positions"], images)
        for _, each, images in first_sequences(project)
    ]
    assert len(own) == 8
    assert project.steps()[0]["loss"] == pytest.approx(-torch.cat(own).mean().item(), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("project", ["qwen2_vl"], indirect=True)
def test_each_taught_reply_has_the_images_before_it_when_the_template_rewrites_earlier_turns(project, tmp_path):
    folder = shutil.copytree(project.config().model.name, tmp_path / "rewriting")
    template = (folder / "chat_template.jinja").read_text()  # as Qwen3.5's, it begins only the last reply in this way
    template = template.replace(":{% endif %}{% for", ":{{ 'h' * loop.last }}{% endif %}{% for")
    (folder / "chat_template.jinja").write_text(template.replace("prompt %}:", "prompt %}:h"))
    turns = zip(["user", "assistant"] * 2, ["<image>a", "b", "c<image>", "1"], strict=True)
    row = {"messages": [{"role": role, "content": text} for role, text in turns], "image": ["0.png", "tall.jpg"]}
    project.write_data("train.jsonl", [row] * 8)
    with trainer_thread(config := project.config(f"--supervised {ON_POLICY} --model.name {folder}")):
        orchestrate_here(config)

    model, images = vision.load_whole(folder), [(project.folder / name).read_bytes() for name in row["image"]]
    first, second = from_record(project.rollouts()[0]).payload.sequences
    own = [
        vision.reference_logprobs(model, each.token_ids.tolist(), each.positions, images[:count])
        for each, count in ((first, 1), (second, 2))
    ]
    assert project.steps()[0]["loss"] == pytest.approx(-torch.cat(own).mean().item(), abs=1e-5)


@pytest.mark.slow
def test_a_teacher_sees_the_images_too(project, train, tmp_path):
    (folder := tmp_path / "teacher").mkdir()
    vision.make_vlm(folder, "qwen2_vl", seed=1)
    teacher = ServerThread(project.config(f"--model.name {folder}")).start()
    train(f'{ON_POLICY} --teacher.urls ["{teacher.url}"]')
    teacher.stop()

    model = vision.load_whole(folder)
    for row, sequence, images in list(first_sequences(project))[::3]:
        own = vision.reference_logprobs(model, sequence["token_ids"], sequence["positions"], images).detach()
        np.testing.assert_allclose(np.frombuffer(row["arrays"][0]["data"], np.float32), own, atol=1e-4)


@pytest.mark.slow
def test_a_server_that_lays_images_out_differently_stops_the_run(project, start_server):
    other = start_server(flags="--model.image-args.max-pixels 64")
    with (
        trainer_thread(config := project.config(urls_flag(other))),
        pytest.raises(Exception, match=r"model\.image_args"),
    ):
        orchestrate_here(config)


@pytest.mark.slow
@pytest.mark.parametrize("project", ["qwen3_vl"], indirect=True)
def test_ranks_with_different_numbers_of_images_keep_step(project, server, command):
    command("rl", f"{ON_POLICY} {urls_flag(server)} --trainer.ranks 2 --trainer.micro-batch-tokens 40").succeeds()
    assert all(step["logprob_gap/mean"] < 1e-5 and step["grad_norm"] > 0 for step in project.steps())
