"""The cases in `tests/inputs/formats` that turn on a model's format, and others of their kinds."""

import asyncio
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM, GenerationConfig, LlamaConfig

from orchestrator.algorithms.loading import open_algorithm
from orchestrator.rewards.styles import Progress
from orchestrator.rollouts.generation import Sampling
from orchestrator.workers.pool import WorkerPools
from shared.config.cli import parse
from shared.errors import InputError
from shared.runtime.teardown import Teardown
from tandem.check import TextCheck
from tests.support.families import ANSWER, THOUGHT, family_of, save_tokenizer
from tests.support.scripted import ScriptedServer

CASES = Path(__file__).parents[2] / "inputs/formats"


class Case:
    def __init__(self, folder, name, template, rows=None, **options):
        self.folder = shutil.copytree(CASES / name, folder / name)
        self.tokenizer = save_tokenizer(self.folder / "model", template, **options)
        if rows:
            (self.folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def config(self, *flags):
        return parse(["@", str(self.folder / "config.toml"), "--model.name", str(self.folder / "model"), *flags], {})

    def run(self, use, *flags):
        async def main():
            async with Teardown() as teardown:
                envs = (await open_algorithm(config, config.env, WorkerPools(self.folder / "log", teardown))).envs
                return [await use(env) for env in envs.values()]

        config = self.config(*flags)
        return asyncio.run(main())

    def play(self, replies, n=1, *flags):
        """The scored rollouts of each environment."""

        async def use(env):
            episodes = await env.generate(0, ScriptedServer(self.tokenizer, replies), Sampling(n, 1.0, 999, 0))
            return await env.score(0, episodes, Progress(0, 1))

        return self.run(use, *flags)

    def taught(self, *flags):
        """For each row, the prompt and the ids of each reply that carries loss."""

        async def use(env):
            return [
                [
                    (self.tokenizer.decode(sequence.token_ids[: places[0]]), sequence.token_ids[places].tolist())
                    for sequence in env.runner.episodes_of(env.problems[index])[0].payload.sequences
                    for places in np.split(sequence.positions, np.flatnonzero(np.diff(sequence.positions) > 1) + 1)
                ]
                for index in range(len(env.problems))
            ]

        return self.run(use, "--supervised", *flags)[0]

    def taught_texts(self, *flags):
        return [[self.tokenizer.decode(ids) for _, ids in row] for row in self.taught(*flags)]


def said(*texts, **marks):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    messages[1] |= marks
    return {"messages": messages}


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "gemma4"])
def test_only_the_final_answer_is_graded(tmp_path, template):
    lines = map(json.loads, (CASES / "reward-reasoning-channels/replies.jsonl").read_text().splitlines())
    own = [each for each in lines if each["template"] == template]
    rewards = '["exact_match", "math", {function = "regex", args.pattern = "(?P<answer>72)"}]'
    case = Case(tmp_path, "reward-reasoning-channels", template)
    [rollouts] = case.play([each["reply"] for each in own], len(own), "--env.0.reward", rewards)
    assert [list(each.reward_parts.values()) for each in rollouts] == [[each["right"]] * 3 for each in own]


def test_a_reward_and_a_game_can_take_the_reply_whole_or_in_parts(tmp_path):
    case, family = Case(tmp_path, "reward-reasoning-channels", "gptoss"), family_of("gptoss")
    (case.folder / "own.py").write_text(f"""
def reward(completion, final_text, reasoning_text):
    return (completion, final_text, reasoning_text) == {(family.thought + family.answer, ANSWER, THOUGHT)}

class Game:
    def reset(self): ...
    def step(self, final_text): return None, final_text == {ANSWER!r}
""")
    flags = ["--env.0.reward", f"{case.folder}/own.py:reward", "--env.0.environment", f"{case.folder}/own.py:Game"]
    [[rollout]] = case.play([family.thought + family.answer], 1, *flags)
    assert rollout.reward == 2


def test_check_accepts_a_bare_answer_after_a_prompt_that_opens_the_reasoning(tmp_path):
    check = TextCheck(Case(tmp_path, "reward-reasoning-channels", "qwen3_5_think").config(), None, 1, print)
    asyncio.run(check.run())
    assert not check.faults


def test_an_agents_structured_output_scores_after_reasoning(tmp_path):
    [[rollout]] = Case(tmp_path, "agent-structured-after-thinking", "qwen3").play(['<think>6 x 12</think>{"eggs": 72}'])
    assert rollout.reward == 1


@pytest.mark.slow
def test_an_optional_text_argument_stays_text(tmp_path):
    case = Case(tmp_path, "tool-optional-string", "qwen3_5_nothink")
    call = "<tool_call>\n<function=install>\n<parameter=version>\n3.10\n</parameter>\n</function>\n</tool_call>"
    case.play([call, "done"])
    assert [json.loads((case.folder / name).read_text()) for name in ("tool.json", "agent.json")] == ["3.10"] * 2


def test_a_mistral_model_with_no_template_is_not_prompted_as_plain_text_unasked(tmp_path):
    case = Case(tmp_path, "reward-reasoning-channels", "mistral")
    (case.folder / "model/chat_template.jinja").unlink()
    (case.folder / "model/tekken.json").write_text("{}")
    with pytest.raises(InputError, match=r"tekken\.json and no chat template"):
        case.play(["72"])
    assert case.play(["72"], 1, "--env.0.use-chat-template", "false")[0][0].reward == 2


def test_alpacas_input_follows_its_instruction(tmp_path, caplog):
    prompts = [prompt for [(prompt, _)] in Case(tmp_path, "sft-alpaca-input", "qwen2_5").taught()]
    assert "user\nName a river.<|im_end|>" in prompts[0] and "Give the sum.\n\n14 and 27<|im_end|>" in prompts[2]
    assert "never sees" not in caplog.text


def test_the_other_columns_of_a_prompt_reach_the_model_or_are_named(tmp_path, caplog):
    row = {"instruction": "Who?", "context": "Al did.", "system": "Be brief.", "history": [["a", "b"]], "output": "Al"}
    row |= {"choices": ["Al?", "Bo?"], "source": "web", "notes": "It is told in the first person."}
    row |= {
        "A": 4,
        "input": [1],
        "article": "\u4eca\u5929\u5317\u4eac\u4e0b\u4e86\u4e00\u573a\u5927\u96e8",
        "mask_history": True,
    }
    [[(prompt, _)]] = Case(tmp_path, "sft-alpaca-input", "qwen2_5", [row]).taught()
    assert [each.partition("\n")[2] for each in prompt.split("<|im_end|>\n")[:-1]] == [
        *("Be brief.", "a", "b", "Who?\n\nAl did.")
    ]
    assert "never sees the text in 'choices', 'notes', 'A', 'input', 'article'." in caplog.text
    assert "whatever 'mask_history' says" in caplog.text


def test_an_input_that_its_instruction_happens_to_contain_is_shown_too(tmp_path):
    rows = [{"instruction": text, "input": "5", "output": "20"} for text in ("Add 15.", "Add 15.\n5")]
    [(first, _)], [(second, _)] = Case(tmp_path, "sft-alpaca-input", "qwen2_5", rows).taught()
    assert "Add 15.\n\n5<" in first and "Add 15.\n5<" in second


def test_reasoning_is_taught_in_any_spelling_and_a_tag_that_is_only_mentioned_is_none(tmp_path):
    question, answer = said("a", "b")["messages"]
    item = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "c"}]}
    spellings = [
        [answer | {"content": "c", "channel": "analysis"}, answer],
        [item, answer],
        [answer | {"thought": "c"}],
    ]
    spellings += [[answer | {"reasoning_details": [{"text": "c"}]}], [answer | {"content": "Use </think> to end."}]]
    case = Case(tmp_path, "sft-loss-flags", "qwen3", [{"messages": [question, *each]} for each in spellings])
    assert case.taught_texts() == [
        *[["<think>\nc\n</think>\n\nb<|im_end|>"]] * 4,
        ["<think>\n\n</think>\n\nUse </think> to end.<|im_end|>"],
    ]


def test_a_rows_system_prompt_is_used(tmp_path):
    rows = [said("a", "b") | {"system": "Be brief."}, said("a", "b") | {"system_prompt": "Be brief."}]
    assert all(
        "system\nBe brief.<" in prompt for [(prompt, _)] in Case(tmp_path, "sft-loss-flags", "qwen2_5", rows).taught()
    )


def test_no_marked_reply_is_taught(tmp_path):
    texts = Case(tmp_path, "sft-loss-flags", "qwen2_5").taught_texts()
    assert texts == [[f"{number}.<|im_end|>"] for number in (6, 8, 10, 12)]


def test_other_trainers_marks_are_followed(tmp_path):
    skipped = [
        {"train": False},
        {"masked": True},
        {"loss_mask": "0"},
        {"weight": 0.0},
        {"Loss": "False"},
        {"label": False},
    ]
    skipped += [{"metadata": {"weight": 0}}, {"label": -100}, {"tool_calls": [{"name": "f", "weight": 0}]}]
    skipped += [{"content": [{"type": "text", "text": "b", "train": False}]}]
    taught = [
        {"train": True},
        {"masked": False},
        {"weight": 1},
        {"loss": None},
        {"label": "greeting"},
        {"constraints": 2},
    ]
    case = Case(tmp_path, "sft-loss-flags", "qwen2_5", [said("a", "b", "c", "d", **each) for each in skipped + taught])
    assert list(map(len, case.taught())) == [1] * len(skipped) + [2] * len(taught)


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (said("a", "b", weight=0.5), "weight"),
        (said("a", "b", mask=1), "mask"),
        (said("a", "b", train_detail=[{"begin_offset": 0, "train": False}]), "train_detail"),
        (said("a", [{"text": "b", "train": False}, {"text": "c", "train": True}]), "train"),
        (said("a", "b", "c", "d") | {"loss_mask": [0, 0, 0, 1]}, "loss_mask"),
        ({"prompt": "a", "completion": "b", "label": False}, "label"),
        ({"prompt": "a", "completion": "b", "label": "False"}, "label"),
        (said("a", "b", "c", "d") | {"loss_masks": "[0, 0, 0, 1]"}, "loss_masks"),
        (said("a", "b") | {"metadata": {"sample_weight": 0}}, "sample_weight"),
    ],
)
def test_a_mark_that_cannot_be_followed_is_refused_by_name(tmp_path, row, name):
    with pytest.raises(InputError, match=f"row 1 has .*'{name}'"):
        Case(tmp_path, "sft-loss-flags", "qwen2_5", [row]).taught()


@pytest.mark.parametrize(
    "template",
    [
        *("nemotron_3_nano", "glm4moe", "glm4_7", "glm5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "laguna_v3"),
        *("deepseek_r1_distill", "olmo3_think", "gptoss", "gemma4", "gemma4_v10", "mistral_medium_3_5"),
    ],
)
def test_think_tags_in_a_reply_are_taught_as_the_models_own_tokens(tmp_path, template):
    case, family = Case(tmp_path, "sft-think-tag-as-text", template), family_of(template)
    [[(prompt, ids)]] = case.taught()
    text, stop, _ = family.reply(prompt, reasons=True, calls=False)
    expected = text.replace(THOUGHT, "Each has three.").replace(ANSWER, "Nine.")
    assert "".join(case.tokenizer.decode(ids[:-1]).split()) == "".join(expected.split())
    assert "Each has three." in expected and case.tokenizer.decode(ids[-1:]) in (
        stop,
        family.eos * ("olmo" in template),
    )
    assert ids == case.tokenizer.encode(case.tokenizer.decode(ids), add_special_tokens=False)


@pytest.mark.parametrize(
    ("template", "name", "off"),
    [
        *((each, "enable_thinking", "false") for each in ("qwen3", "gemma4")),
        ("mistral_medium_3_5", "reasoning_effort", '"none"'),
    ],
)
def test_reasoning_is_not_taught_after_a_prompt_that_turns_it_off(tmp_path, template, name, off):
    with pytest.raises(InputError, match="row 1 has, in message 2, reasoning that its prompt turns off"):
        Case(tmp_path, "sft-think-tag-as-text", template).taught("--env.0.chat-template-args", f"{{{name} = {off}}}")


@pytest.mark.parametrize(
    ("template", "end"), [("qwen2_5_base", "<|im_end|>"), ("llama3", "<|eot_id|>"), ("gemma3", "<end_of_turn>")]
)
def test_a_base_model_stops_at_the_end_of_its_templates_turn(tmp_path, template, end):
    case = Case(tmp_path, "sft-base-end-token", template, stops=["<|endoftext|>"])
    assert case.taught_texts()[0] == [f"3{end}"]


def test_an_end_of_turn_that_is_no_token_is_not_taught(tmp_path):
    source = "{% for m in messages %}{{ m.content }}\n### End\n{% endfor %}"
    case = Case(tmp_path, "sft-base-end-token", "qwen2", stops=["<|endoftext|>"], source=source)
    assert case.taught_texts()[0] == ["3<|endoftext|>"]


@pytest.mark.slow
def test_a_base_model_that_was_taught_is_right_in_its_evaluation(tmp_path, command):
    case = Case(tmp_path, "sft-base-end-token", "smollm2", stops=["<|endoftext|>"])
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(case.tokenizer), eos_token_id=case.tokenizer.eos_token_id, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(case.folder / "model")
    args = ["@", str(case.folder / "config.toml"), "--env.0.system-prompt", ".", "--eval.env.0.system-prompt", "."]
    command(
        "sft", args=[*args, "--model.name", str(case.folder / "model"), "--output-dir", str(tmp_path / "out")]
    ).succeeds()

    result = tmp_path / "out/weights/step_40"
    assert case.tokenizer.convert_tokens_to_ids("<|im_end|>") in GenerationConfig.from_pretrained(result).eos_token_id
    args += ["--model.name", str(result), "--output-dir", str(tmp_path / "eval")]
    command("tandem", args=["eval", *args]).succeeds()
