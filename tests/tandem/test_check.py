import asyncio

import pytest

from orchestrator.data.tokenizer import Tokenizer
from shared.errors import InputError
from tandem.check import TextCheck
from tests.orchestrator.envs.agents.test_roles import ASK
from tests.orchestrator.monitor.test_report import HOSTILE, SHOWN
from tests.support.scripted import save_scripted_model


@pytest.fixture
def no_weights(project):
    save_scripted_model(project.folder / "model")
    return f"--model.name {project.folder}/model --model.seq-len 99"


def check(project, flags, reply=None):
    lines = []
    asyncio.run((result := TextCheck(project.config(flags), reply, 1, lines.append)).run())
    return result, "\n".join(lines)


def test_it_shows_the_prompt_its_length_and_each_score(project, no_weights):
    project.write_data("train.jsonl", [{"prompt": "a", "answer": 7}, {"prompt": "a" * 76, "answer": 8}])
    project.set_reward("def many_a(completion): return {'score': len(completion), 'as': completion.count('a')}")
    project.configure(reward=["exact_match", "rewards.py:many_a"])
    result, output = check(project, no_weights, "a 7")
    assert "21 to 96 tokens, median 58.5. All fit in model.seq_len = 99" in output
    assert (
        "env letters, row 1, 21 of 99 tokens:\n  | <s>user: a</s>\n  | assistant: \n"
        "  the reference answer '7': exact_match 1, many_a 1 (as 0)\n"
        "  an empty reply: exact_match 0, many_a 0 (as 0)\n"
        "  your reply 'a 7': exact_match 0, many_a 3 (as 1)\n"
    ) in output
    assert "eval.env letters, row 1" in output and not result.faults
    assert [each[:39] for each in result.warnings] == ["env letters: 1 of 2 prompts leave less "]


@pytest.mark.parametrize(
    ("body", "fault", "warning"),
    [
        ("int(completion) + 1", "on an empty reply, many_a raised ValueError", None),
        ("None", "on the reference answer, many_a returned None", None),
        ("1 if completion else None", None, None),
        ("0", None, "no higher than an empty reply"),
    ],
)
def test_a_reward_that_fails_is_a_fault_and_one_that_may_want_a_format_is_a_warning(
    project, no_weights, body, fault, warning
):
    project.set_reward(f"def many_a(completion): return {body}")
    result, _ = check(project, f"{no_weights} --eval.env []")
    for found, expected in ((result.faults, fault), (result.warnings, warning)):
        assert [expected in each for each in found] == [True] * bool(expected)


def test_a_config_that_needs_a_gpu_gets_a_warning_where_there_is_none(project, no_weights):
    result, _ = check(project, f"{no_weights} --eval.env [] --inference.quantization fp8")
    assert any("would refuse to start. inference.quantization: fp8 needs vLLM" in each for each in result.warnings)
    assert not result.faults


def test_an_answer_that_math_cannot_read_is_found_past_the_rows_that_are_shown(project, no_weights):
    project.write_data("train.jsonl", [{"prompt": "a", "answer": answer} for answer in ("1", "x^2", "$$", "2")])
    project.configure(reward="math")
    [fault] = check(project, no_weights)[0].faults
    assert fault.startswith("env letters, row 3: on the reference answer, math raised ValueError")


def test_routing_replay_needs_a_mixture_of_experts(project, no_weights):
    with pytest.raises(InputError, match=r"trainer\.routing_replay: .* is no mixture of experts"):
        check(project, f"{no_weights} --trainer.routing-replay")


def test_a_class_writes_the_prompt_and_scores_the_reply(project, no_weights):
    source = "class Game:\n def reset(self): return 'go'\n def step(self, reply): return None, len(reply)"
    (project.folder / "game.py").write_text(source)
    project.configure(environment="game.py:Game", reward=[])
    _, output = check(project, no_weights, "abc")
    assert "| <s>user: go</s>" in output and "your reply 'abc': environment 3" in output


@pytest.mark.slow
def test_the_command_keeps_text_as_text_and_its_exit_code_tells(project, no_weights, command):
    project.write_data("train.jsonl", [{"prompt": HOSTILE}])
    project.set_reward("def many_a(completion): return 1 / len(completion)")
    done = command("tandem", args=["check", *project.args(no_weights), "--reply", "b"])
    assert done.wait() == 1 and SHOWN in done.output and "\x1b" not in done.output
    assert "your reply 'b': many_a 1" in done.output and "ZeroDivisionError" in done.output.splitlines()[-1]


@pytest.mark.slow
def test_text_that_the_terminal_cannot_show_is_escaped(project, command):
    done = command("tandem", args=["check", *project.args(""), "--reply", "\u00eb"], env={"PYTHONIOENCODING": "ascii"})
    assert "\\xeb" in done.succeeds().output


@pytest.mark.slow
def test_the_users_loss_and_advantage_function_are_tried(project, no_weights, command):
    (project.folder / "own.py").write_text(
        "def loss(logprobs, advantages): return -logprobs * advantages\n"
        "def unknown(logprobs, values): return -logprobs * values\n"
        "def by_part(reward_parts): return [each['many_a'] for each in reward_parts]\n"
        "def too_few(rewards): return rewards[1:]\n"
    )
    flags = f"{no_weights} --advantage.function {project.folder}/own.py:"
    result, output = check(project, f"{flags}by_part --trainer.loss.function {project.folder}/own.py:loss")
    assert not result.faults and "own.py:loss gives a gradient" in output
    [fault] = check(project, f"{flags}too_few")[0].faults
    assert fault.startswith("env letters, row 1: on the rewards [0.001, 0.001, 0.0, 0.0], the advantage function")
    done = command("tandem", args=["check", *project.args(f"{no_weights} --trainer.loss.function own.py:unknown")])
    assert done.wait() == 2 and "should take some of logprobs" in done.output and "'values'" in done.output


def test_long_prompts_are_tokenized_a_few_at_a_time_and_progress_is_shown(project, no_weights, monkeypatch, caplog):
    sizes, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *call, **keys: sizes.append(len(call[1])) or encode(*call, **keys))
    monkeypatch.setattr("orchestrator.envs.row_check.BATCH_CHARACTERS", 1000)
    monkeypatch.setattr("orchestrator.envs.row_check.SECONDS_BETWEEN_LINES", 0)
    project.write_data("train.jsonl", [{"prompt": "é" * 60}] * 99 + [{"prompt": "é" * 90}])
    with caplog.at_level("INFO"), pytest.raises(InputError, match=r"1 of the prompts: row 100 \(110 tokens\)"):
        check(project, no_weights)
    assert max(sizes) <= 1000 / 60 and "env letters: checked 50 of 100 rows" in caplog.text


@pytest.mark.parametrize(
    ("flags", "prompt_length", "expected"),
    [
        ("", 1500, 2048),
        ("--sampling.max-tokens 2500", 1500, 4036),
        ("--eval.max-tokens 2500", 1500, 4036),
        ("--sampling.max-tokens 9000", 3000, 4096),  # the model's own limit
        ("--sampling.max-tokens 2500 --model.seq-len 2048", 1900, 2048),
        ("--sampling.max-tokens 500", 1600, None),
    ],
)
def test_a_seq_len_that_was_not_set_cuts_no_reply_short(project, no_weights, flags, prompt_length, expected):
    project.config_path.write_text(project.config_path.read_text().replace("seq_len = 64", ""))
    project.write_data("train.jsonl", [{"prompt": "a" * prompt_length}])
    flags += f" --model.name {project.folder}/model"
    if expected:
        assert f"All fit in model.seq_len = {expected}." in check(project, flags)[1]
    else:
        with pytest.raises(InputError, match=r"2048 leaves no room for a reply of 500 tokens.*Raise model\.seq_len"):
            check(project, flags)


@pytest.mark.slow
def test_a_misspelt_role_pools_with_roles_and_a_wrong_optimizer_are_found(project, no_weights):
    (project.folder / "agent.py").write_text(f"{ASK}\ndef run(): ask('a', 'q'); return {{'roles': {{'a': 1, 'b': 0}}}}")
    project.configure(agent="agent.py:run", reward=[])
    result, _ = check(project, "--eval.env [] --model.lora.rank 2 --roles.A.own-adapter true --buffer.pools.easy 0.2")
    assert "roles.A.own_adapter: no episode here had that role, only a, b" in result.warnings
    assert [fault.split()[0] for fault in result.faults] == ["buffer.pools"]
    with pytest.raises(InputError, match="momentun"):
        check(project, "--trainer.optim.optimizer muon --trainer.optim.args.momentun 0.5")
