"""Which rollouts of an evaluation count as having solved their problem, for pass@k."""

import math
from collections.abc import Callable

from orchestrator.rollouts.rollout import Rollout
from shared.config import EnvConfig, RewardConfig

_VERDICTS = {-1, 0, 1}  # the values of a reward that says only right or wrong


def pass_at(k: int, num_passed: int, num_samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(num_samples - num_passed, k) / math.comb(num_samples, k)


def pass_rule(env: EnvConfig, scored: list[Rollout], pass_reward: float | None) -> Callable[[Rollout], bool] | None:
    """Whether a rollout passes. None if these rewards do not say.

    The sum decides only against a threshold of the user's, since a format reward alone can reach any default.
    """
    if pass_reward is not None:
        return lambda rollout: rollout.reward is not None and rollout.reward >= pass_reward
    if graders := [reward.label for reward in env.reward if reward.weight >= 0 and _checks_the_answer(reward)]:
        return lambda rollout: any(rollout.reward_parts.get(name, 0) >= 1 for name in graders)

    # Any of the main rewards may be the one that checks the answer, so all of them have to agree.
    weights = {name: 1.0 for rollout in scored for name in rollout.reward_parts}  # an environment's or an agent's own
    weights |= {reward.label: reward.weight for reward in env.reward}
    patterns = {reward.label for reward in env.reward if reward.function == "regex"}  # these check only the form
    main_weight = min(1.0, max((weights[name] for name in weights.keys() - patterns or weights), default=0))

    def verdicts(rollout: Rollout) -> set[float]:
        return {value for name, value in rollout.reward_parts.items() if weights[name] >= main_weight}

    if main_weight <= 0 or not all(verdicts(rollout) <= _VERDICTS for rollout in scored):
        return None
    return lambda rollout: verdicts(rollout) == {1}


def _checks_the_answer(reward: RewardConfig) -> bool:
    if reward.function == "regex":
        return "(?P<answer>" in str(reward.args.get("pattern"))
    return reward.function in ("exact_match", "math", "reasoning_gym")
