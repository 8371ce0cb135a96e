"""Whole runs of tasks that go beyond one turn and one reward."""

import json

import pytest
import torch

from orchestrator.rollouts.evaluation import summarise
from shared.config import EvalConfig
from shared.errors import TandemError
from tandem.audit import audit
from tests.orchestrator.buffer.test_buffer import rollouts
from tests.orchestrator.test_failures import edit_choices
from tests.support.models import load_reference, reference_logprobs
from tests.support.threads import urls_flag

GAME = """
class Game:
    def reset(self, prompt): ...
    def step(self, reply): return "h h", reply.count("a")
"""


def test_each_token_of_a_multi_turn_run_is_trained_in_the_context_it_was_sampled_in(project, train, model_of):
    (project.folder / "game.py").write_text(GAME)
    project.configure(environment="game.py:Game", max_turns=3)
    train("--max-steps 2 --buffer.max-staleness 0 --sampling.max-tokens 16 --trainer.loss.function gspo")
    train("--max-steps 3 --buffer.max-staleness 0 --sampling.max-tokens 16 --ckpt.resume-step 2")
    assert all(line["logprob_gap/mean"] < 1e-4 and line["env/letters/turns"] > 1 for line in project.steps())
    model, rows = load_reference(model_of("llama")), [row for row in project.rollouts() if row["step"] == 1]
    for row in [row for row in rows if row["num_turns"] > 1]:
        expected = reference_logprobs(model, row["prompt_ids"], row["completion_ids"]) * torch.tensor(row["loss_mask"])
        torch.testing.assert_close(torch.tensor(row["logprobs"]), expected, atol=1e-4, rtol=0)
    sampled = sum(sum(row["loss_mask"] or []) or len(row["completion_ids"]) for row in rows)
    assert project.steps()[0]["tokens/trained"] == sampled < sum(len(row["completion_ids"]) for row in rows)
    assert {"env/letters/reward/environment", "env/letters/reward/many_a"} <= set(project.steps()[0])


def test_truncated_rollouts_are_masked_and_accounted_for(project, train):
    train("--advantage.mask-truncated --advantage.normalize --max-steps 2")
    assert {row["finish_reason"] for row in project.rollouts("trained")} == {"stop"}
    assert {row["finish_reason"] for row in project.rollouts("filtered")} == {"length"}
    assert [line["groups/trained"] for line in project.steps()] == [4, 4] and not audit(project.run.root).breaches


def test_answers_and_pools_survive_a_resume_and_the_audit_is_clean(project, train):
    answers = [7, "007", [7], {"x": 1}]
    project.write_data("train.jsonl", [{"prompt": "a", "answer": answer} for answer in answers])
    project.set_reward(f"def many_a(answer): return {answers}.index(answer) / 3")
    train("--eval.env [] --max-steps 1")
    train("--eval.env [] --max-steps 3 --ckpt.resume-step latest --buffer.pools.easy 0")
    train("--eval.env [] --max-steps 5 --ckpt.resume-step latest")
    assert all(row["reward"] == row["problem_id"] / 3 for row in project.rollouts())
    assert {row["problem_id"] for row in project.rollouts() if row["pool"]} == {0, 1, 2}
    assert project.steps()[2]["env/letters/pool/easy"] == 1 and not audit(project.run.root).breaches


def test_a_sustained_rate_of_bad_logprobs_stops_the_run(server, train):
    server.hook = edit_choices(lambda body, choices: choices[0].update(logprobs=None))
    with pytest.raises(TandemError, match="missing or invalid log-probabilities for"):
        train("--max-steps 99 --eval.env [] --group-size 8 --groups-per-step 16")


def test_an_evaluation_has_its_own_sampling_and_records_its_version(project, server, train):
    flags = "--eval.group_size 3 --eval.temperature 0.5 --eval.top-p 0.9 --eval.max-tokens 2 --eval.pass-reward 0.001"
    train(f"{flags} --inference.sync-interval 2 --eval.interval 3")
    own = [body for body in server.bodies("/v1/completions") if body["n"] == 3]
    assert {(body["temperature"], body["top_p"], body["max_tokens"]) for body in own} == {(0.5, 0.9, 2)}
    assert [(line["step"], line["eval/version"]) for line in project.evals()] == [(0, 0), (3, 3), (4, 4)]
    assert all(0 < line["eval/letters/pass@1"] <= line["eval/letters/pass@3"] for line in project.evals())
    reloads = [body["kwargs"]["weights_path"][-1] for body in server.bodies("/collective_rpc")]
    assert reloads == list("0234")


def test_pass_at_k_on_a_worked_example():
    summary = summarise("env", [rollouts(1, 0, 0, 0), rollouts(0, 0, 0, 0.5)], EvalConfig(group_size=4, temperature=1))
    assert [summary[f"pass@{k}"] for k in (1, 2, 4)] == [0.125, 0.25, 0.5]


@pytest.mark.parametrize("lora", ["", "--model.lora.rank 2"])
def test_the_eval_command_gives_what_the_run_recorded(project, server, train, command, lora):
    def evaluate(*args):
        done = command("tandem", args=["eval", *project.args(urls_flag(server)), *args])
        return done.wait(), done.output

    def reward_in(output):
        return json.loads(output[output.index("{") :])["eval/letters/reward"]

    train(f"{lora} --trainer.optim.lr 0.05")
    before, after = (project.evals()[index]["eval/letters/reward"] for index in (0, -1))
    code, output = evaluate()
    assert reward_in(output) == before if lora else (code == 2 and "another run's weights" in output)
    assert reward_in(evaluate("--weights", "run/weights/step_4")[1]) == after != before
