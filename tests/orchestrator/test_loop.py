"""Whole runs that go well."""

import asyncio
import threading
from itertools import pairwise

import pytest
import torch

from orchestrator.training.connection import TrainerConnection
from shared.errors import InputError
from shared.rpc import wire
from shared.runtime.layout import steps_in
from tandem.audit import audit
from tests.support.models import BOS, EOS, SECOND_EOS, load_reference, reference_logprobs
from tests.support.threads import urls_flag
from trainer.learner import Learner


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 4])
@pytest.mark.parametrize("max_steps", [1, 2, 3])
def test_a_short_run_ends_with_checkpoint_weights_and_a_slow_evaluation(project, server, train, max_steps, staleness):
    async def slow_evaluation(request, body, handler):
        await asyncio.sleep(0.3 if body and body.get("n") == 1 else 0)
        return await handler(request)

    server.hook = slow_evaluation
    trainer = train(f"--max-steps {max_steps} --buffer.max-staleness {staleness} --eval.interval 9 --ckpt.interval 9")
    assert trainer["close"].exit_code == 0
    assert [line["step"] for line in project.steps()] == list(range(1, max_steps + 1))
    assert [line["step"] for line in project.evals()] == [0, max_steps]
    assert project.checkpoints() == list(steps_in(project.run.weights)) == [max_steps]
    assert len(server.group_requests()) == 4 * max_steps
    assert not audit(project.run.root).breaches


def test_on_policy_the_trainer_scores_what_was_sampled_at_any_temperature(project, train):
    train("--buffer.max-staleness 0 --sampling.temperature 0.6 --trainer.optim.lr 0.02 --ckpt.keep-weights-every 3")
    assert all(line["logprob_gap/mean"] < 1e-4 and line["staleness/max"] == 0 for line in project.steps())
    assert list(steps_in(project.run.weights)) == [3, 4]
    model = load_reference(project.run.weights_at(3))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for row in project.rollouts()[-16:]:
        expected = reference_logprobs(model, row["prompt_ids"], row["completion_ids"], 0.6)
        torch.testing.assert_close(torch.tensor(row["logprobs"]), expected, atol=1e-4, rtol=0)
        assert row["prompt_ids"].count(BOS) == 1
        assert (row["finish_reason"] == "stop") == (row["completion_ids"][-1] in (EOS, SECOND_EOS))


@pytest.mark.slow
def test_an_on_policy_run_trains_while_it_generates(server, train, monkeypatch):
    """The last group is held back until the trainer has begun, so a loop that waited for the batch would hang."""
    has_begun, original = threading.Event(), Learner.forward_backward
    monkeypatch.setattr(Learner, "forward_backward", lambda *args: (has_begun.set(), original(*args))[1])
    held = []

    async def hold_the_first_group(request, body, handler):
        if body and body.get("n", 1) > 1 and not held:
            held.append(has_begun.is_set())
            held.append(await asyncio.to_thread(has_begun.wait, 60))
        return await handler(request)

    server.hook = hold_the_first_group
    train("--max-steps 1 --buffer.max-staleness 0")
    assert held == [False, True]


@pytest.mark.slow
def test_an_export_goes_before_the_next_steps_gradient_though_its_groups_are_ready(train, monkeypatch):
    verbs, original = [], TrainerConnection.request
    monkeypatch.setattr(
        TrainerConnection, "request", lambda link, verb: (verbs.append(type(verb)), original(link, verb))[1]
    )
    train("--buffer.max-staleness 4 --eval.env [] --ckpt.interval 9")
    assert [after for before, after in pairwise(verbs) if before is wire.OptimStep] == [wire.ExportWeights] * 4


@pytest.mark.slow
def test_an_evaluation_sees_one_version_and_a_sync_waits_for_it(server, train):
    labels = []

    async def slow_evaluation(request, body, handler):
        if body and body.get("n") == 1:
            await asyncio.sleep(0.3)
            labels.append(server.calls[-1][2].rpartition("-")[2])
        return await handler(request)

    server.hook = slow_evaluation
    train("--buffer.max-staleness 4")
    assert labels == ["v0"] * 4 + ["v2"] * 4 + ["v4"] * 4
    control = [path for path, _, _ in server.calls if path in ("/pause", "/collective_rpc", "/resume")]
    assert control == ["/pause", "/collective_rpc", "/resume"] * 5  # once for each version, 0 to 4


@pytest.mark.slow
def test_freshest_order_cancels_slow_groups_and_queues_them_again(project, server, train):
    async def first_problem_hangs(request, body, handler):
        if body and body.get("n", 1) > 1 and body["prompt"] == server.group_requests()[0]["prompt"]:
            await asyncio.sleep(600)
        return await handler(request)

    server.hook = first_problem_hangs
    train("--buffer.order freshest --max-steps 8")
    slow_draw = next(group["draw"] for group in project.groups("expired") if group["completion"] is None)
    assert [group["draw"] for group in project.groups("expired")].count(slow_draw) == 2
    assert len(project.groups()) == 32 and not audit(project.run.root).breaches


@pytest.mark.slow
def test_batches_are_full_when_most_groups_are_filtered_and_some_fail(project, train):
    project.set_reward(
        "import random\n"
        "def many_a(answer): return 1 if answer % 10 < 7 else None if answer % 10 == 7 else random.random()"
    )
    train("--buffer.max-staleness 0 --buffer.filter-equal-rewards")
    assert [line["groups/trained"] for line in project.steps()] == [4] * 4
    assert {group["problem_id"] % 10 for group in project.groups("filtered")} == set(range(7))
    assert {group["reason"] for group in project.groups("failed")} == {"the reward returned None"}
    result = audit(project.run.root)
    assert not result.breaches and result.outcomes.total() == 1 + max(row["group_id"] for row in project.rollouts())


@pytest.mark.slow
def test_an_epoch_ends_with_a_smaller_batch(project, train):
    train("--max-steps 99 --epochs 1 --groups-per-step 16")
    assert [line["groups/trained"] for line in project.steps()] == [16, 16, 8]
    assert sorted(group["problem_id"] for group in project.groups()) == list(range(40))
    assert project.evals()[-1]["step"] == 3 and project.checkpoints()[-1] == 3


@pytest.mark.slow
def test_overrides_reach_trainer_and_server_alike(project, start_server, train, model_of):
    flags = "--model.overrides.num-hidden-layers 1 --model.overrides.rope-parameters.rope-theta 3.0"
    train(f"{flags} {urls_flag(start_server(flags=flags))} --buffer.max-staleness 0")
    assert all(line["logprob_gap/mean"] < 1e-4 for line in project.steps())
    saved = load_reference(project.run.weights_at(4)).config
    assert (saved.num_hidden_layers, saved.rope_parameters["rope_theta"]) == (1, 3.0)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "a", "answer": 1}, {"question": "a"}], r"row 2 has no column 'prompt'.*\['question'\]"),
        ([{"prompt": None, "answer": 1}], "row 1 has null in the column 'prompt'"),
        ([{"prompt": "a", "solution": 1}], r"row 1 has no column 'answer', which the reward takes.*'solution'"),
        (
            [{"prompt": "a" * size, "answer": 1} for size in (60, 61, 62)],
            r"2 of the prompts: row 2 \(64 tokens\), row 3",
        ),
        ([], "holds no problems"),
    ],
)
def test_bad_data_is_named_by_row_before_any_request(project, server, train, rows, message):
    project.set_reward("def many_a(answer): return 1")
    project.write_data("train.jsonl", rows)
    with pytest.raises(InputError, match=message):
        train()
    assert not server.calls
