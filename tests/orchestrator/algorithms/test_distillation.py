"""On-policy distillation, with a real server as the teacher."""

import json

import numpy as np
import pytest
from aiohttp import web

from orchestrator.algorithms.distill import Distillation
from orchestrator.checkpoint.rollout_settings import changed_settings
from orchestrator.rollouts.records import from_record
from shared.errors import InputError
from shared.runtime.placement import place, served_gpus
from tandem.audit import audit
from tests.support.models import EOS, SECOND_EOS, VOCAB, load_reference, make_model, make_tokenizer, reference_logprobs
from tests.support.threads import ServerThread, orchestrate_here, trainer_thread, urls_flag


@pytest.fixture
def teacher(start_server, model_of):
    return start_server(flags=f"--model.name {model_of('qwen3')}")


def taught_by(server):
    return f'--teacher.urls ["{server.url}"]'


def scores_in(row):
    return np.frombuffer(row["arrays"][-1]["data"], np.float32)


@pytest.mark.parametrize("kind", ["qwen3", "hybrid"])  # with the tree's cache, and without
def test_the_advantage_is_the_rewards_plus_the_weighted_reverse_kl(project, train, start_server, model_of, kind):
    teacher = start_server(flags=f"--model.name {model_of(kind)}")
    flags = f"{taught_by(teacher)} --teacher.weight 0.5 --max-steps 2"
    train(flags)

    model, stage = load_reference(model_of(kind)), Distillation(project.config(flags)).token_advantages
    differences = []
    for row in [row for row in project.rollouts() if row["step"] == 2]:
        own = reference_logprobs(model, row["prompt_ids"], row["completion_ids"]).detach().numpy()
        differences.append(np.array(row["logprobs"]) - own)
        np.testing.assert_allclose(stage(from_record(row)), row["advantage"] - 0.5 * differences[-1], atol=1e-4)
    assert project.steps()[1]["teacher/kl"] == pytest.approx(np.concatenate(differences).mean(), abs=1e-4)
    assert len(teacher.bodies("/v1/completions")) == 8  # one request for each group
    assert {route for route, *_ in teacher.calls} <= {"/health", "/v1/models", "/v1/completions", "/metrics"}


@pytest.mark.slow
def test_with_no_reward_the_student_comes_closer_to_the_teacher(project, train, teacher):
    project.configure(reward=[])
    rarely = "--eval.interval 25 --ckpt.interval 25"
    train(f"{taught_by(teacher)} {rarely} --group-size 1 --groups-per-step 16 --max-steps 25 --trainer.optim.lr 1e-2")

    kl = [step["teacher/kl"] for step in project.steps()]
    assert np.mean(kl[-5:]) < 0.6 * np.mean(kl[:2])
    assert "reward/mean" not in project.steps()[0]
    evaluation = json.loads(project.run.metrics.read_text().splitlines()[-1])
    assert "eval/letters/teacher/kl" in evaluation and "eval/letters/reward" not in evaluation
    assert not audit(project.run.root).breaches


@pytest.mark.slow
def test_scores_are_kept_in_the_buffer_and_a_new_teacher_scores_anew(project, start_server, model_of, caplog):
    server = start_server(flags="--deterministic")  # this mode has the buffer full at each checkpoint
    first, second = (start_server(flags=f"--deterministic --model.name {model_of(kind)}") for kind in ("qwen3", "gpt2"))

    def run(teacher, flags):
        teacher.calls.clear()
        name = f"--teacher.name {teacher.config.model.name}"
        config = project.config(
            f"{urls_flag(server)} {taught_by(teacher)} {name} --deterministic --max-steps 3 {flags}"
        )
        with trainer_thread(config):
            orchestrate_here(config)
        return len(teacher.bodies("/v1/completions"))

    assert run(first, "") == 12
    before = project.outcome()
    assert run(first, "--ckpt.resume-step 2") == 0
    assert project.outcome() == before
    assert run(second, "--ckpt.resume-step 2") == 4
    assert "teacher.name changed" in caplog.text


def test_teachers_from_the_same_step_of_two_runs_are_not_the_same(project):
    first, second = (project.config(f"--teacher.name /runs/{run}/step_20").without_secrets() for run in "ab")
    assert changed_settings(first, second) == {"letters": ["teacher.name"]}


@pytest.mark.slow
def test_a_token_that_fills_the_context_gets_no_score_and_the_others_do(project, train, teacher, model_of):
    project.write_data("train.jsonl", [{"prompt": "a" * 58}] * 4)
    train(f"{taught_by(teacher)} --max-steps 1")

    row = next(row for row in project.rollouts("trained") if len(row["sequences"][0]["token_ids"]) == 64)
    own = reference_logprobs(load_reference(model_of("qwen3")), row["prompt_ids"], row["completion_ids"]).detach()
    np.testing.assert_allclose(scores_in(row), [*own[:-1], row["logprobs"][-1]], atol=1e-4)


@pytest.mark.slow
def test_a_failed_request_is_made_again_and_a_bad_score_fails_its_rollout_alone(project, train, start_server):
    async def faulty(request, body, handler):
        if request.path != "/v1/completions":
            return await handler(request)
        if (number := len(teacher.bodies("/v1/completions"))) == 1:
            return web.Response(status=500)
        reply = json.loads((await handler(request)).body)
        for entry in reply["choices"][0]["prompt_logprobs"][-1].values() if number == 2 else ():
            entry["logprob"] = float("nan")
        return web.Response(text=json.dumps(reply))

    teacher = start_server(faulty)
    train(f"{taught_by(teacher)} --max-steps 1 --groups-per-step 1")
    assert [row["reason"] for row in project.rollouts()] == [
        "the teacher sent missing or invalid log-probabilities",
        None,
        None,
        None,
    ]


@pytest.mark.parametrize("is_named", [True, False])
def test_a_teacher_with_another_vocabulary_is_refused_before_any_rollout(project, train, server, tmp_path, is_named):
    folder = make_model(tmp_path / "other")
    make_tokenizer([*VOCAB[:4], *VOCAB[:3:-1]]).save_pretrained(folder)  # as many tokens, under other ids
    teacher = ServerThread(project.config(f"--model.name {folder}")).start()
    with pytest.raises(InputError, match=r"the vocabulary of .*other differs"):
        train(f"--teacher.name {folder}" if is_named else taught_by(teacher))
    teacher.stop()
    assert not server.group_requests()


@pytest.mark.slow
def test_a_teacher_that_ends_with_another_token_judges_stopping_by_its_own(project, train, start_server, tmp_path):
    folder = make_model(tmp_path / "chat", "qwen3")
    (tokenizer := make_tokenizer()).eos_token = "<end>"
    tokenizer.save_pretrained(folder)
    train(f"{taught_by(start_server(flags=f'--model.name {folder}'))} --max-steps 1 --sampling.max-tokens 30")

    model, stopped = load_reference(folder), [row for row in project.rollouts() if row["completion_ids"][-1] == EOS]
    assert stopped
    for row in stopped:
        own = reference_logprobs(model, row["prompt_ids"], [*row["completion_ids"][:-1], SECOND_EOS])
        np.testing.assert_allclose(scores_in(row), own.detach().numpy(), atol=1e-4)


def test_a_teacher_whose_end_would_not_stop_the_student_is_refused(project, train, tmp_path):
    folder = make_model(tmp_path / "chat")
    (tokenizer := make_tokenizer()).eos_token = "<s>"
    tokenizer.save_pretrained(folder)
    with pytest.raises(
        InputError, match=r"ends a reply with <s>, and the student only with </s> or <end>.*\[1, 2, 0\]"
    ):
        train(f"--teacher.name {folder}")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--teacher.weight 2", "needs the `name`"),
        ("--group-size 1", "group_size: must be at least 2"),
        ("--teacher.name x --group-size 1", "group_size: must be at least 2"),
        ("--teacher.name x --group-size 1 --env.0.reward [] --env.0.environment rewards.py:G", "group_size: must be"),
        ("--env.0.reward []", "env.0: needs a `reward`"),
        ("--teacher.name x --env.0.reward [] --buffer.filter-equal-rewards", "env.0 has no `reward`"),
        ('--teacher.urls ["http://a"] --inference.urls ["http://a"]', "the student's weights"),
        ('--teacher.urls ["http://a"] --teacher.gpus 2', "gpus has no effect"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, flags, said):
    with pytest.raises(InputError, match=said):
        project.config(flags)


def test_the_teacher_gets_the_last_gpus_or_shares_the_only_one(project):
    config = project.config("--teacher.name x")
    assert (served_gpus(config, list("0123"))["teacher"], place(config, list("0123")).server_gpus) == (
        ["3"],
        [["1"], ["2"]],
    )
    assert (served_gpus(config, ["0"])["teacher"], place(config, ["0"]).server_gpus) == (["0"], [["0"]])
    with pytest.raises(InputError, match="leaves none"):
        place(project.config("--teacher.name x --teacher.gpus 2"), list("01"))


@pytest.mark.slow
def test_a_teacher_that_tandem_started_is_restarted_and_ends_with_the_run(project, command, model_of):
    run = command("rl", f"--teacher.name {model_of('qwen3')} --max-steps 40 --ckpt.interval 40")
    run.wait_for("step 2/")
    log = str(project.run.log("teacher"))
    [teacher] = [each for each in run.family("inference") if any(file.path == log for file in each.open_files())]
    teacher.kill()

    run.succeeds().assert_all_gone()
    assert "Recovered" in run.output and "teacher/kl" in run.output
    assert len(project.rollouts("trained")) == len(project.rollouts()) == 40 * 16
