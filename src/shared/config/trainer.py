"""The keys of [trainer]."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from shared.config.section import Section, Share, built_in_or_file
from shared.errors import InputError

Beta = Annotated[float, Field(ge=0, lt=1)]

LOSSES_WITHOUT_SAMPLER = ("cross_entropy", "weighted")  # they need no log-probabilities but the trainer's
BUILT_IN_LOSSES = ("masked_ratio", "ppo", "cispo", "gspo", *LOSSES_WITHOUT_SAMPLER)
BUILT_IN_OPTIMIZERS = ("adamw", "muon")
_CLIPS = {"ppo": (0.2, 0.28), "cispo": (1.0, 4.0), "gspo": (3e-4, 4e-4)}


class OptimConfig(Section):
    """[trainer.optim]: the optimizer and its learning-rate schedule."""

    optimizer: str = "adamw"
    """adamw, muon, or a subclass of `torch.optim.Optimizer` of your own, as "optim.py:Lion"."""
    args: dict[str, JsonValue] = {}
    """More arguments for Muon or your class, such as momentum."""
    lr: NonNegativeFloat = 1e-6
    """The peak learning rate."""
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

    @field_validator("optimizer")
    @classmethod
    def _is_known(cls, optimizer: str) -> str:
        return built_in_or_file(optimizer, BUILT_IN_OPTIMIZERS)

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        if self.args and self.optimizer == "adamw":
            raise ValueError("args is for muon or a class of your own. AdamW has the keys betas and eps")
        if ".py:" in self.optimizer and (key := self.first_changed("betas", "eps")):
            raise ValueError(f"{key} is AdamW's. For a class of your own, put it in args")
        if own := {"lr", "weight_decay"} & self.args.keys():
            raise ValueError(f"{min(own)} is a key of its own, and not one of args")
        if self.min_lr_ratio and self.decay == "constant":
            raise ValueError("min_lr_ratio has no effect unless decay is linear or cosine")
        return self


class LossConfig(Section):
    """[trainer.loss]: the policy loss and the KL penalty."""

    function: str = "masked_ratio"
    """masked_ratio, ppo, cispo, gspo, cross_entropy, weighted, or yours as "f.py:f". For diffusion, ppo by default."""
    max_shift: Share = 0.2
    """masked_ratio drops a token once its probability has moved this far, the way that its advantage pushes."""
    max_ratio: float = Field(default=8, ge=1)
    """The cap on an importance weight: in masked_ratio, and where the advantage is negative in ppo and gspo."""
    clip_low: Share | None = None
    """The ratio is clipped at 1 - clip_low. By default 0.2 for ppo, 1 for cispo and 0.0003 for gspo."""
    clip_high: NonNegativeFloat | None = None
    """And at 1 + clip_high. By default 0.28 for ppo, 4 for cispo and 0.0004 for gspo."""
    average: Literal["token", "sequence", "sum", "constant"] | None = None
    """How the tokens' losses are averaged: token, sequence, sum or constant. By default the loss's own way."""
    kl_weight: NonNegativeFloat = 0
    """The weight of a KL penalty to the starting model. Without LoRA, the trainer then holds a second model."""
    entropy_weight: float = 0
    """The weight of a bonus for the entropy at each sampled token. Below 0 it is a penalty."""
    args: dict[str, JsonValue] = {}
    """More arguments for a loss of your own."""

    @property
    def averaged_by(self) -> str:
        return self.average or {"gspo": "sequence", "weighted": "sum"}.get(self.function, "token")

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        low, high = _CLIPS[self.function]
        low = low if self.clip_low is None else self.clip_low
        high = high if self.clip_high is None else self.clip_high
        return 1 - low, 1 + high

    @field_validator("function")
    @classmethod
    def _is_known(cls, function: str) -> str:
        return built_in_or_file(function, BUILT_IN_LOSSES)

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        unused = [] if self.function in _CLIPS else ["clip_low", "clip_high"]
        unused += [] if self.function == "masked_ratio" else ["max_shift"]
        unused += [] if self.function in ("masked_ratio", "ppo", "gspo") else ["max_ratio"]
        unused += ["args"] if self.function in BUILT_IN_LOSSES else []
        if key := self.first_changed(*unused):
            raise ValueError(f"{key} has no effect on the loss {self.function}")
        return self


class SimulateConfig(Section):
    """[trainer.simulate]: a trainer that only sleeps."""

    step_seconds: NonNegativeFloat = 30
    """Any key of this table replaces the trainer with sleeps, to measure the servers. This is a step's."""
    sync_seconds: NonNegativeFloat = 2
    """How long a sync pauses the servers."""


class TrainerConfig(Section):
    """[trainer]: the process that computes gradients."""

    address: str | None = Field(default=None, pattern=r"^tcp://[\w.-]+:\d{1,5}$")
    """As "tcp://127.0.0.1:5555". By default a free loopback port. Any other host needs TANDEM_SECRET."""
    ranks: PositiveInt | None = None
    """FSDP ranks to start: by default one on a CPU, or half of the GPUs. Under torchrun, its world size counts."""
    replicas: PositiveInt = 1
    """Copies of the model, each sharded over its own ranks (HSDP). With one for each node, shards stay on theirs."""
    expert_parallel: PositiveInt = 1
    """Divide a mixture's experts into this many shares, and send each token to its experts' ranks."""
    context_parallel: PositiveInt = 1
    """Ranks that share each micro-batch, for rollouts that are too long for one."""
    routing_replay: bool = False
    """Send each token to the experts that the sampler chose for it. For a mixture of experts."""
    packing: Literal["tree", "flat"] = "tree"
    """tree computes each distinct prefix, or each distinct latent, once; flat computes every rollout whole."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in one pass of one rank: by default what fits, and on a CPU at most 2048. A longer rollout goes alone."""
    compile: bool | None = None
    """Run torch.compile on each block, by default on a GPU. false also replaces FlexAttention with SDPA."""
    activation_checkpointing: bool | None = None
    """Recompute each block in the backward pass. By default only where a language model needs that to fit in memory."""
    connect_timeout: PositiveFloat = 600
    """Seconds that trainer and orchestrator wait for each other to appear."""
    heartbeat_timeout: float = Field(default=60, ge=1, le=6000)
    """Seconds of silence after which either takes the other for dead. A pass that lasts as long gets a warning."""
    minibatches: PositiveInt = 1
    """Cut each step's batch into this many parts, with an update after each."""
    epochs_per_batch: PositiveInt = 1
    """Go through each step's batch this many times."""
    ema_decay: Beta = 0
    """Above 0, a moving average of the weights with this decay for each step is what is evaluated and kept."""
    optim: OptimConfig = OptimConfig()
    loss: LossConfig = LossConfig()
    simulate: SimulateConfig | None = None

    @property
    def updates_per_step(self) -> int:
        return self.minibatches * self.epochs_per_batch

    def check_layout(self, num_ranks: int) -> None:
        """Raises InputError unless that many ranks can be laid out as these keys say."""
        if num_ranks % self.replicas:
            raise InputError(f"trainer.replicas: {num_ranks} ranks cannot be divided among {self.replicas} replicas")
        for key, count in (("expert_parallel", num_ranks // self.replicas), ("context_parallel", num_ranks)):
            if count % getattr(self, key):
                ranks = "ranks" if count == num_ranks else "ranks of a replica"
                raise InputError(
                    f"trainer.{key}: {getattr(self, key)} must divide the number of {ranks}, which is {count}. "
                    "See trainer.ranks."
                )
