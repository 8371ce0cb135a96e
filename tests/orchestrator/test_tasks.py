"""Whole runs of tasks that go beyond one turn and one reward."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from orchestrator.envs.episodes import Episode
from orchestrator.rollouts.rollout import TokenSequence
from shared.errors import TandemError
from tandem.audit import audit
from tests.orchestrator.test_failures import edit_choices
from tests.support.models import load_reference, reference_logprobs
from tests.support.threads import urls_flag
from trainer.learner import Learner

pytestmark = pytest.mark.slow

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


def test_advantages_that_differ_by_token_reach_the_trainer_also_from_a_checkpoint(project, train, monkeypatch):
    source = "def f(rewards, lengths): return [[r * n for n in range(size)] for r, size in zip(rewards, lengths)]"
    (project.folder / "own.py").write_text(source)
    flags = f"--advantage.function {project.folder}/own.py:f --buffer.max-staleness 3 --eval.env []"
    train(flags)
    received, original = [], Learner.forward_backward
    monkeypatch.setattr(Learner, "forward_backward", lambda *args: (received.extend(args[1]), original(*args))[1])
    train(f"{flags} --ckpt.resume-step 2")
    rows = [row for row in project.rollouts() if row["step"] > 2]
    assert any(row["server"] is None for row in rows)  # from the checkpoint
    expected = [np.float32(row["reward"] * np.arange(row["length"])).tolist() for row in rows]
    assert sorted(sample.advantages.tolist() for sample in received) == sorted(expected)
    assert [row["advantage"] for row in rows] == pytest.approx([np.mean(each) for each in expected])


def test_a_rollout_of_several_sequences_is_trained_logged_and_resumed(project, train, monkeypatch):
    def with_its_first_token_again(episode):
        rollout, whole = original(episode), episode.sequence
        first = TokenSequence(whole.token_ids[: whole.positions[0] + 1], whole.positions[:1], whole.logprobs[:1])
        return replace(rollout, payload=replace(rollout.payload, sequences=(first, whole)))

    original, flags = Episode.to_rollout, "--buffer.max-staleness 3 --trainer.optim.lr 0 --eval.env []"
    monkeypatch.setattr(Episode, "to_rollout", with_its_first_token_again)
    train(flags)
    train(f"{flags} --ckpt.resume-step 2")
    for line in project.steps():
        rows = [row for row in project.rollouts() if row["step"] == line["step"]]
        assert line["logprob_gap/mean"] < 1e-4 and line["rollouts/trained"] == len(rows) == 16
        assert line["tokens/trained"] == sum(len(row["completion_ids"]) + 1 for row in rows)
        assert all(row["sequences"][1]["token_ids"] == row["prompt_ids"] + row["completion_ids"] for row in rows)
    assert not audit(project.run.root).breaches


def test_a_rewards_other_numbers_are_metrics_of_steps_and_evaluations_also_after_a_resume(project, train):
    project.set_reward("def many_a(completion): return {'score': len(completion), 'twice': 2 * len(completion)}")
    train("--buffer.max-staleness 3")
    train("--buffer.max-staleness 3 --ckpt.resume-step 2")
    for lines, prefix in ((project.steps(), "env/letters"), (project.evals(), "eval/letters")):
        assert [line[f"{prefix}/metric/many_a/twice"] for line in lines] == [
            2 * line[f"{prefix}/reward"] for line in lines
        ]


def test_a_seq_len_that_is_not_set_follows_the_model(project, command):
    project.config_path.write_text(project.config_path.read_text().replace("seq_len = 64\n", ""))
    command("rl", "--max-steps 1 --eval.env []").succeeds()
    assert "seq_len = 1024" in project.run.config.read_text()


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
