"""Every setting of a run. Trainer, orchestrator and server all read this one config."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(pattern=r"^[\w.-]+$")]

BUILT_IN_REWARDS = ("exact_match", "regex", "math")
BUILT_IN_LOSSES = ("masked_ratio", "ppo", "cispo", "gspo", "cross_entropy")
_CLIPS = {"ppo": (0.2, 0.28), "cispo": (1.0, 4.0), "gspo": (3e-4, 4e-4)}


def _built_in_or_file(function: str, built_in: tuple[str, ...]) -> str:
    if function not in built_in and ".py:" not in function:
        raise ValueError(f'{function!r} should be one of {", ".join(built_in)}, or a function as "file.py:name"')
    return function


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    def first_changed(self, *keys: str) -> str | None:
        """The first of these that is not at its default."""
        return next((key for key in keys if getattr(self, key) != type(self).model_fields[key].default), None)


class LoraConfig(Section):
    rank: int = Field(default=16, ge=1, le=512)
    """Any key of this table turns LoRA on: only an adapter is trained, saved and sent to the servers."""
    alpha: PositiveFloat = 32
    """The adapter is scaled by alpha / rank."""
    target_modules: list[str] = []
    """Names of the linear layers to adapt. By default all but the output head."""
    merge: bool = True
    """Also write the final model with the adapter merged in, to weights/step_N/merged."""


class ModelConfig(Section):
    name: str = Field(min_length=1)
    """A hub id or a folder."""
    seq_len: int = Field(default=2048, ge=2)
    """The most tokens in a prompt and its completion together."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of compute: auto is bfloat16 on a GPU and float32 on a CPU. Master weights are float32."""
    overrides: dict[str, Any] = {}
    """Fields of the model's own config to replace, in trainer and server alike. "None" stands for null."""
    lora: LoraConfig | None = None

    def dtype_on(self, *, gpu: bool) -> str:
        return self.dtype if self.dtype != "auto" else "bfloat16" if gpu else "float32"


class SamplingConfig(Section):
    temperature: float = Field(default=1.0, ge=0.01, le=2)
    """Applied by the sampler and by the trainer."""
    max_tokens: PositiveInt = 512
    """The most tokens in one reply."""


class RewardConfig(Section):
    function: str = Field(min_length=1)
    """exact_match, regex, math, or a function as "rewards.py:correct". `reward = "..."` is short for this."""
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
        return _built_in_or_file(function, BUILT_IN_REWARDS)


def reward_tables(value: Any) -> list[Any]:
    """The short forms of `reward` as a list of tables."""
    return [
        {"function": each} if isinstance(each, str) else each
        for each in (value if isinstance(value, list) else [value])
    ]


class EnvConfig(Section):
    name: Name = "default"
    """Names this environment in metrics and rollouts: letters, digits, and _ . -"""
    data: str = Field(min_length=1)
    """A JSON Lines, JSON, CSV, TSV or Parquet file, a folder of them, a saved dataset or buffer, or a hub id."""
    subset: str | None = None
    """The config of a hub dataset."""
    split: str | None = None
    """The split of a dataset. By default train, and test for evaluation."""
    prompt_column: str = "prompt"
    """The column that holds the prompt: text, or a list of chat messages."""
    prompt_template: str | None = None
    """A Jinja template over the columns, as "Solve: {{ question }}", in place of prompt_column."""
    system_prompt: str | None = None
    """Goes before each prompt that has no system message of its own."""
    use_chat_template: bool = True
    """If false, or if the model has none, the model continues the prompt as plain text."""
    chat_template_args: dict[str, JsonValue] = {}
    """Variables for the chat template, such as enable_thinking = false."""
    answer_column: str = "answer"
    """The column that a reward receives as `answer`."""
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
    interval: PositiveInt = 50
    """Steps between evaluations. There is also one before the first step and one after the last."""
    group_size: PositiveInt = 1
    """Rollouts of each problem. pass@k is reported for this k and the powers of two below it."""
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
        if not self.temperature and (key := self.first_changed("group_size", "top_p", "top_k")):
            raise ValueError(f"greedy rollouts are all the same, so eval.{key} needs an eval.temperature")
        if any(env.first_changed("weight") for env in self.env):
            raise ValueError("weight has no effect in [[eval.env]], where each is evaluated whole")
        return self


class AdvantageConfig(Section):
    normalize: bool = False
    """Divide reward minus the group's mean by the group's standard deviation."""
    function: str | None = None
    """Your own, as "file.py:name". It takes a group's `rewards`, and returns a list of advantages."""
    mask_truncated: bool = False
    """Do not train a rollout that was cut off by a cap on tokens or turns. It stays in its group's baseline."""

    @model_validator(mode="after")
    def _check_one_way(self) -> Self:
        if self.normalize and self.function:
            raise ValueError("normalize has no effect with a function of your own")
        return self


class PoolsConfig(Section):
    easy: NonNegativeFloat = 0.1
    """Any key of this table turns pools on. The easy pool's share of the draws."""
    normal: NonNegativeFloat = 0.8
    """The share of the normal pool, where every problem starts."""
    hard: NonNegativeFloat = 0.1
    """The share of the hard pool."""
    easy_from: float = 0.9
    """A problem is easy while its last group's mean reward is at least this."""
    hard_up_to: float = 0.1
    """And hard while it is at most this."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.hard_up_to >= self.easy_from or not self.easy + self.normal + self.hard:
            raise ValueError("hard_up_to must be below easy_from, and some pool needs a share")
        return self


class BufferConfig(Section):
    max_staleness: NonNegativeInt = 4
    """How many versions a trained token may lag behind the trainer. 0 is on-policy."""
    order: Literal["oldest", "freshest"] = "oldest"
    """oldest trains groups in the order drawn and wastes none; freshest takes the newest finished ones."""
    from_scratch: bool = False
    """On a resume, keep the weights and optimizer but start a new buffer."""
    filter_equal_rewards: bool = False
    """Replace a group whose rewards are all equal, since it has no gradient."""
    reward_band: tuple[float, float] | None = None
    """Replace a group whose mean reward is outside [low, high]."""
    max_consecutive_drops: PositiveInt = 256
    """Stop the run once this many groups in a row were filtered or failed."""
    pools: PoolsConfig | None = None

    @field_validator("reward_band")
    @classmethod
    def _low_then_high(cls, band: tuple[float, float] | None) -> tuple[float, float] | None:
        if band and band[0] > band[1]:
            raise ValueError("should be [low, high]")
        return band


class InferenceConfig(Section):
    urls: list[Annotated[str, Field(pattern=r"^https?://[^/\s]+")]] = []
    """Servers that are already running, with their key in TANDEM_API_KEY. With none, Tandem starts its own."""
    backend: Literal["auto", "vllm", "embedded"] = "auto"
    """The kind of server to start: auto is vllm where it is installed and there is a GPU."""
    gpus: PositiveInt | None = None
    """GPUs for the servers, from the end of the visible ones. By default those that the trainer leaves."""
    tensor_parallel: PositiveInt = 1
    """GPUs for each vLLM server."""
    colocate: bool | None = None
    """Trainer and servers take turns on the same GPUs. By default only if there is just one."""
    vllm_command: str | None = None
    """The vllm program, if it is not the one in Tandem's environment."""
    vllm_args: list[str] = []
    """More arguments for `vllm serve`. They come last, so they beat Tandem's."""
    host: str = "127.0.0.1"
    """The address of the `inference` command. Whoever can reach it can replace the weights."""
    port: int = Field(default=8000, ge=0, le=65535)
    """Its port. The servers that the orchestrator starts take free ones, on loopback."""
    sync_interval: PositiveInt = 1
    """Optimizer steps between updates of the servers' weights. At most buffer.max_staleness + 1."""
    max_logprob_gap: PositiveFloat = 0.1
    """How far sampler and trainer may differ at equal weights, as a mean over tokens."""
    max_requests_per_second: PositiveFloat | None = None
    """A cap over all servers together."""
    max_inflight: PositiveInt | None = None
    """Rollouts generated at once. By default all that the staleness bound allows, up to 256 a server."""
    kv_cache_gb: PositiveFloat = 2
    """The most memory for the KV cache of the embedded server, or of vLLM on a CPU."""
    group_timeout: PositiveFloat = 3600
    """Seconds after which a group that is still being generated counts as failed."""
    startup_timeout: PositiveFloat = 1200
    """Seconds to wait for the servers to come up, or to load weights."""
    outage_timeout: PositiveFloat = 60
    """Seconds that the run goes on with no working server."""


class OptimConfig(Section):
    lr: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: PositiveFloat = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: NonNegativeFloat = 0
    """Decoupled weight decay, applied to matrices only."""
    max_grad_norm: PositiveFloat = 1
    """The gradient is scaled down to this norm."""
    warmup_steps: NonNegativeInt = 0
    """The rate rises linearly over this many steps."""
    decay: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls between the warm-up and the end of the run."""
    min_lr_ratio: Share = 0
    """The share of the peak rate that the decay ends at."""

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        if self.min_lr_ratio and self.decay == "constant":
            raise ValueError("min_lr_ratio has no effect unless decay is linear or cosine")
        return self


class LossConfig(Section):
    function: str = "masked_ratio"
    """masked_ratio, ppo, cispo, gspo, cross_entropy, or your own as "loss.py:name"."""
    max_shift: Share = 0.2
    """masked_ratio drops a token once its probability has moved this far, the way that its advantage pushes."""
    max_ratio: float = Field(default=8, ge=1)
    """masked_ratio's cap on a token's importance weight."""
    clip_low: Share | None = None
    """The ratio is clipped at 1 - clip_low. By default 0.2 for ppo, 1 for cispo and 0.0003 for gspo."""
    clip_high: NonNegativeFloat | None = None
    """And at 1 + clip_high. By default 0.28 for ppo, 4 for cispo and 0.0004 for gspo."""
    kl_weight: NonNegativeFloat = 0
    """The weight of a KL penalty to the starting model. Without LoRA, the trainer then holds a second model."""

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        low, high = _CLIPS[self.function]
        low = low if self.clip_low is None else self.clip_low
        high = high if self.clip_high is None else self.clip_high
        return 1 - low, 1 + high

    @field_validator("function")
    @classmethod
    def _is_known(cls, function: str) -> str:
        return _built_in_or_file(function, BUILT_IN_LOSSES)

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        unused = [] if self.function in _CLIPS else ["clip_low", "clip_high"]
        unused += [] if self.function == "masked_ratio" else ["max_shift", "max_ratio"]
        if key := self.first_changed(*unused):
            raise ValueError(f"{key} has no effect on the loss {self.function}")
        return self


class SimulateConfig(Section):
    step_seconds: NonNegativeFloat = 30
    """Any key of this table replaces the trainer with sleeps, to measure the servers. This is a step's."""
    sync_seconds: NonNegativeFloat = 2
    """How long a sync pauses the servers."""


class TrainerConfig(Section):
    address: str | None = Field(default=None, pattern=r"^tcp://[\w.-]+:\d{1,5}$")
    """As "tcp://127.0.0.1:5555". By default a free loopback port. Any other host needs TANDEM_SECRET."""
    ranks: PositiveInt | None = None
    """FSDP ranks to start: by default one on a CPU, or half of the GPUs. Under torchrun, its world size counts."""
    packing: Literal["tree", "flat"] = "tree"
    """tree computes each distinct prefix once; flat computes every rollout whole."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in one pass of one rank: by default 2048 on a CPU and 8192 on a GPU. A longer rollout goes alone."""
    compile: bool | None = None
    """Run torch.compile on each block, by default on a GPU. false also replaces FlexAttention with SDPA."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    connect_timeout: PositiveFloat = 600
    """Seconds that trainer and orchestrator wait for each other to appear."""
    heartbeat_timeout: float = Field(default=60, ge=1, le=6000)
    """Seconds of silence after which either takes the other for dead. Heartbeats go on during a long step."""
    optim: OptimConfig = OptimConfig()
    loss: LossConfig = LossConfig()
    simulate: SimulateConfig | None = None


class CheckpointConfig(Section):
    interval: PositiveInt = 50
    """Steps between checkpoints. There is also one after the last step, and on SIGINT, SIGTERM or SIGHUP."""
    keep: PositiveInt = 3
    """How many checkpoints to keep."""
    keep_weights_every: PositiveInt | None = None
    """Keep the model of every k-th step under weights/. The last step's is always kept."""
    resume_step: NonNegativeInt | Literal["latest"] | None = None
    """The checkpoint to resume from. "latest" (or -1) starts from step 0 if none was ever committed."""
    grace_period: PositiveFloat = 120
    """Seconds that the trainer outlives a SIGTERM, so that the last checkpoint gets written."""
    max_restarts: NonNegativeInt = 0
    """How many times `rl` restarts a failed run from its latest checkpoint."""

    @field_validator("resume_step", mode="before")
    @classmethod
    def _minus_one_is_latest(cls, value: object) -> object:
        return "latest" if value in (-1, "-1") else value


class WandbConfig(Section):
    project: str = "tandem"
    """Any key of this table sends the metrics to Weights & Biases. It needs the extra `wandb`."""
    entity: str | None = None
    """The team or user. By default that of your login."""
    name: str | None = None
    """By default the run folder's name."""
    mode: Literal["online", "offline"] | None = None
    """By default WANDB_MODE, or online."""


class LogConfig(Section):
    tensorboard: bool = False
    """Write the metrics to tensorboard/ in the run folder. It needs the extra `tensorboard`."""
    wandb: WandbConfig | None = None


class PlanConfig(Section):
    run: Path | None = None
    """For `tandem plan`: an earlier run's folder, for the lengths and speeds that this table leaves out."""
    max_staleness: list[NonNegativeInt] = Field(default=[0, 1, 2, 4, 8], min_length=1)
    """The bounds to try."""
    servers: list[PositiveInt] = []
    """The numbers of servers to try. By default 1, 2 and 4 times that of the run, or of inference.urls."""
    steps: PositiveInt = 40
    """Steps to measure for each, once the buffer has filled."""
    median_length: PositiveInt | None = None
    """Rollouts are log-normal around this many tokens, up to sampling.max_tokens."""
    length_sigma: NonNegativeFloat = 1
    """The deviation of their logarithm."""
    rollout_speed: PositiveFloat | None = None
    """Tokens a second of a rollout that has a server to itself."""
    server_speed: PositiveFloat | None = None
    """Tokens a second of a saturated server."""
    saturation: Literal["gradual", "sharp"] = "gradual"
    """Whether each further rollout slows the others a little, or none does until the server is saturated."""
    step_seconds: NonNegativeFloat | None = None
    """The trainer's time for a batch of average length. By default the run's, or that of trainer.simulate."""
    sync_seconds: NonNegativeFloat | None = None
    """How long a sync pauses the servers. By default the same, or 0."""
    reward_seconds: NonNegativeFloat | None = None
    """The time to score a group. By default the run's, or 0."""


class Config(Section):
    output_dir: Path = Field(default=Path("outputs/run"), validate_default=True)
    """The run folder, relative to the working directory."""
    max_steps: PositiveInt | None = None
    """Stop after this many optimizer steps."""
    epochs: PositiveInt | None = None
    """Stop after this many passes over the data. One, if max_steps is not set either."""
    seed: NonNegativeInt = 0
    """Decides the order of problems and every sample."""
    groups_per_step: PositiveInt = 8
    """Problems in one optimizer step."""
    group_size: int = Field(default=8, ge=2)
    """Rollouts of each problem."""
    model: ModelConfig
    sampling: SamplingConfig = SamplingConfig()
    env: list[EnvConfig] = []
    """The data to train on, and its reward."""
    eval: EvalConfig = EvalConfig()
    advantage: AdvantageConfig = AdvantageConfig()
    buffer: BufferConfig = BufferConfig()
    inference: InferenceConfig = InferenceConfig()
    trainer: TrainerConfig = TrainerConfig()
    ckpt: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    plan: PlanConfig = PlanConfig()

    @property
    def rollouts_per_step(self) -> int:
        return self.groups_per_step * self.group_size

    @property
    def max_epochs(self) -> int | None:
        return self.epochs or (None if self.max_steps else 1)

    def resuming(self, step: Literal["latest"] | None) -> Self:
        """A copy with the two keys that describe a single start set anew."""
        config = self.model_copy(deep=True)
        config.ckpt.resume_step, config.buffer.from_scratch = step, False
        return config

    @field_validator("output_dir")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().resolve()

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for key, envs in (("env", self.env), ("eval.env", self.eval.env)):
            names = [env.name for env in envs]
            if len(set(names)) < len(names):
                raise ValueError(f"{key}.name: each [[{key}]] needs a name of its own, but they are {names}")
        if (self.inference.max_inflight or self.group_size) < self.group_size:
            raise ValueError(f"inference.max_inflight: must hold one group of group_size = {self.group_size}")
        if self.inference.sync_interval > self.buffer.max_staleness + 1:
            raise ValueError(
                f"inference.sync_interval: {self.inference.sync_interval} steps on the same servers' weights need "
                f"buffer.max_staleness of at least {self.inference.sync_interval - 1}"
            )
        need_a_model = {
            "model.lora": self.model.lora,
            "trainer.address": self.trainer.address,
            "trainer.loss.kl_weight": self.trainer.loss.kl_weight,
            "inference.colocate": self.inference.colocate,
            "ckpt.keep_weights_every": self.ckpt.keep_weights_every,
        }
        if self.trainer.simulate and (keys := [key for key, value in need_a_model.items() if value]):
            raise ValueError(f"{', '.join(keys)}: needs a real trainer and its model, but trainer.simulate is set")
        if self.buffer.from_scratch and self.ckpt.resume_step is None:
            raise ValueError("buffer.from_scratch: only has a meaning with ckpt.resume_step")
        return self
