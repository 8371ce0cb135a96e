"""What changes in a config for supervised training. One file can serve both `sft` and the `rl` that follows it."""

from typing import TYPE_CHECKING, Any

from shared.config.section import Section
from shared.runtime.logs import log

if TYPE_CHECKING:
    from shared.config.root import Config

LEARNING_RATE = 2e-5

_RL_KEYS = ("sampling", "advantage", "teacher", "inference")
_RL_BUFFER_KEYS = ("max_staleness", "order", "filter_equal_rewards", "reward_band", "pools")
_RL_EVAL_KEYS = ("group_size", "pass_reward", "temperature", "top_p", "top_k", "max_tokens")
_RL_ENV_KEYS = ("reward", "environment", "agent", "agent_command", "agent_error_reward")


def make_supervised(config: "Config") -> None:
    """In place. Settings that only RL has go back to their defaults, and the log names them."""
    if config.diffusion:
        raise ValueError(f"supervised training is for language models, but {config.model.name} is a diffusion model")
    if config.trainer.simulate:
        raise ValueError("trainer.simulate measures the servers, and supervised training has none")
    unused = _reset(config, "", _RL_KEYS) + _reset(config.buffer, "buffer.", _RL_BUFFER_KEYS)
    unused += _reset(config.eval, "eval.", _RL_EVAL_KEYS)
    for name, env in config.named_envs:
        unused += _reset(env, f"{name}.", _RL_ENV_KEYS)
    unused += _reset(config, "", ("group_size",), 1)
    unused += _reset(config.trainer, "trainer.", ("loss",), type(config.trainer.loss)(function="cross_entropy"))
    if "lr" not in config.trainer.optim.model_fields_set:
        config.trainer.optim.lr = LEARNING_RATE
    if unused:
        log.warning(f"Supervised training does not use {', '.join(unused)}")


def _reset(table: Section, prefix: str, keys: tuple[str, ...], value: Any = None) -> list[str]:
    """To `value`, or else to the default. Returns those that had been given another."""
    changed = []
    for key in keys:
        wanted = type(table).model_fields[key].get_default() if value is None else value
        if key in table.model_fields_set and getattr(table, key) != wanted:
            changed.append(prefix + key)
        setattr(table, key, wanted)
    return changed
