"""The keys of [[env]], [eval] and [advantage]."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from shared.config.section import Section, built_in_or_file

Name = Annotated[str, Field(pattern=r"^[\w.-]+$")]

MAX_GROUP_SIZE = 16384  # the most completions that vLLM gives for one request
TEXT_REWARDS = ("exact_match", "regex", "math")
IMAGE_REWARDS = ("jpeg_compressibility", "image_scorer")
BUILT_IN_REWARDS = TEXT_REWARDS + IMAGE_REWARDS


class RewardConfig(Section):
    """[[env.reward]]: one term of an environment's reward."""

    function: str = Field(min_length=1)
    """exact_match, regex, math, jpeg_compressibility, image_scorer, or your own as "rewards.py:correct"."""
    name: Name | None = None
    """Names this reward in metrics. By default the function's name."""
    weight: float = 1
    """Its factor in the sum."""
    args: dict[str, JsonValue] = {}
    """More arguments for the function, such as regex's `pattern`."""

    @property
    def label(self) -> str:
        return self.name or self.function.rpartition(":")[2]

    @field_validator("function")
    @classmethod
    def _is_known(cls, function: str) -> str:
        return built_in_or_file(function, BUILT_IN_REWARDS)


def reward_tables(value: Any) -> list[Any]:
    """The short forms of `reward` as a list of tables."""
    return [
        {"function": each} if isinstance(each, str) else each
        for each in (value if isinstance(value, list) else [value])
    ]


class EnvConfig(Section):
    """[[env]] and [[eval.env]]: data, and how its rollouts are played and scored."""

    name: Name = "default"
    """Names this environment in metrics and rollouts: letters, digits, and _ . -"""
    data: str = Field(min_length=1)
    """A JSON Lines, JSON, CSV, TSV or Parquet file, a folder of them, a saved dataset or buffer, or a hub id."""
    subset: str | None = None
    """The config of a hub dataset."""
    split: str | None = None
    """The split of a dataset. By default train, and test for evaluation."""
    prompt_column: str = "prompt"
    """The column with the prompt, as text or chat messages; failing that `messages` or `conversations`."""
    prompt_template: str | None = None
    """A Jinja template over the columns, as "Solve: {{ question }}", in place of prompt_column."""
    system_prompt: str | None = None
    """Goes before each prompt that has no system message of its own."""
    use_chat_template: bool = True
    """If false, or if the model has none, the model continues the prompt as plain text."""
    chat_template_args: dict[str, JsonValue] = {}
    """Variables for the chat template, such as enable_thinking = false."""
    chat_template_args_column: str = "chat_template_kwargs"
    """The column with a row's own such variables, if there is one. "" ignores it."""
    tools_column: str = "tools"
    """The column with the schemas of tools that a row shows to the model, if there is one. "" ignores it."""
    last_assistant_message: Literal["continue", "drop"] | None = None
    """For a prompt that ends with one. By default it is continued in the column `prompt`, and refused in others."""
    answer_column: str = "answer"
    """The column that a reward receives as `answer`. Here and in the other keys, `a.b` is a field of a column."""
    reward: Annotated[list[RewardConfig], BeforeValidator(reward_tables)] = []
    """One reward or a list of them, each a table or just its `function`. They are summed."""
    environment: str | None = None
    """A class with `reset` and `step`, as "game.py:Game", for episodes of several turns."""
    tools: list[str] = []
    """Typed functions that the model may call, each as "tools.py:search"."""
    max_turns: PositiveInt = 8
    """The most replies in an episode with an environment class or tools."""
    reward_timeout: PositiveFloat = 30
    """Seconds after which a reward call counts as failed. The first env's also holds for advantage.function."""
    turn_timeout: PositiveFloat = 60
    """The same for a tool, `reset` or `step`."""
    max_concurrent_calls: PositiveInt = 64
    """Open calls to each reward, tool or class. Plain code is also held to one for each core, and to 16."""
    weight: PositiveFloat = 1
    """This environment's share of the groups, relative to the others."""

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        if not (self.reward or self.environment):
            raise ValueError(f'needs a `reward`: {", ".join(BUILT_IN_REWARDS)}, or a function as "rewards.py:correct"')
        labels = [reward.label for reward in self.reward] + ["environment"] * bool(self.environment)
        if len(set(labels)) < len(labels):
            raise ValueError(f"each reward needs a `name` of its own, but they are {labels}")
        return self


class EvalConfig(Section):
    """[eval]: when and how held-out data is scored."""

    interval: PositiveInt = 50
    """Steps between evaluations. There is also one before the first step and one after the last."""
    group_size: int = Field(default=1, ge=1, le=MAX_GROUP_SIZE)
    """Rollouts of each problem, or starting noises. pass@k is reported for this k and the powers of two below it."""
    pass_reward: float = 1
    """A rollout passes with at least this reward."""
    temperature: float = Field(default=0, ge=0, le=2)
    """0 takes the likeliest token."""
    top_p: float = Field(default=1, gt=0, le=1)
    """Sample among the likeliest tokens that make up this much probability."""
    top_k: PositiveInt | None = None
    """Sample among this many of the likeliest tokens."""
    max_tokens: PositiveInt | None = None
    """By default sampling.max_tokens."""
    env: list[EnvConfig] = []
    """Held-out data, with the same keys as [[env]] but for weight."""

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        if any(env.first_changed("weight") for env in self.env):
            raise ValueError("weight has no effect in [[eval.env]], where each is evaluated whole")
        return self


class AdvantageConfig(Section):
    """[advantage]: from a group's rewards to its advantages. The default is GRPO's group-mean baseline."""

    normalize: bool = False
    """Divide reward minus the group's mean by the group's standard deviation. For diffusion, on by default."""
    function: str | None = None
    """Your own, as "file.py:name". From a group's `rewards` to an advantage for each rollout or token."""
    mask_truncated: bool = False
    """Do not train a rollout that was cut off by a cap on tokens or turns. It stays in its group's baseline."""

    @model_validator(mode="after")
    def _check_one_way(self) -> Self:
        if self.normalize and self.function:
            raise ValueError("normalize has no effect with a function of your own")
        return self
