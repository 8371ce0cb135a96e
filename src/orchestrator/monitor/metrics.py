"""A step's groups as numbers."""

import re
from collections import Counter, defaultdict
from statistics import fmean, pstdev

from orchestrator.buffer.buffer import Buffer
from orchestrator.buffer.groups import Group, State
from orchestrator.rollouts.rollout import TEACHER_KL, TOOL_CALLS, TOOL_ERRORS, Rollout
from orchestrator.workers.failures import floor_of
from shared.config import Config

_OF_REWARDS = re.compile(r"reward/\w+|env/[^/]+/reward")
_OF_SAMPLING = re.compile(
    r"(staleness|logprob_gap|ratio|servers|sync|truncated)/\w+|time/(servers_\w+|sync)|tokens/generated|env/[^/]+/truncated"
)
_TOOLS = (TOOL_CALLS, TOOL_ERRORS)


def rollout_metrics(scored: list[Rollout]) -> dict[str, float]:
    """One that failed counts with the floor of each reward and of each number that a reward logs."""
    played = [rollout for rollout in scored if rollout.finish_reason] or scored  # an evaluation may lack some
    metrics = {
        "reward": fmean(rollout.reward for rollout in scored if rollout.reward is not None),
        "length": fmean(rollout.size for rollout in played),
        "truncated": fmean(rollout.is_truncated for rollout in played),
        "turns": fmean(rollout.num_turns for rollout in played),
    }
    named: dict[str, list[float]] = defaultdict(list)
    for rollout in scored:
        for kind, values in (("reward", rollout.reward_parts), ("metric", rollout.metrics)):
            for name, value in values.items():
                if name in _TOOLS or (name != TEACHER_KL and not rollout.failure):
                    named[name if name in _TOOLS else f"{kind}/{name}"].append(value)
    num_failed = sum(bool(rollout.failure) for rollout in scored)
    for name, numbers in named.items():
        metrics[name] = fmean(numbers if name in _TOOLS else numbers + [floor_of(numbers)] * num_failed)
    if taught := [each for each in scored if TEACHER_KL in each.metrics]:  # a mean over tokens, and not over rollouts
        metrics[TEACHER_KL] = fmean([each.metrics[TEACHER_KL] for each in taught], [each.size for each in taught])
    return metrics


def group_metrics(step: int, groups: list[Group]) -> dict[str, float]:
    trained = [group for group in groups if group.state is State.TRAINED]
    means = rollout_metrics([rollout for group in trained for rollout in group.scored])
    staleness = [step - 1 - group.version for group in trained if group.version is not None]
    num_trained = sum(rollout.size for group in trained for rollout in group.trainable)
    rewards = [group.rewards for group in groups if group.rewards]
    outcomes = Counter(group.state for group in groups)
    metrics = {
        "reward/mean": means["reward"],
        "reward/unfiltered": fmean(reward for group in groups for reward in group.rewards),
        "reward/std": pstdev(reward for group in rewards for reward in group),
        "reward/equal_share": fmean(len(set(group)) == 1 for group in rewards),
        "staleness/mean": fmean(staleness),
        "staleness/max": max(staleness),
        "length/mean": means["length"],
        "length/max": max(rollout.size for group in trained for rollout in group.scored),
        "truncated/mean": means["truncated"],
        "truncated/unfiltered": fmean(rollout.is_truncated for group in groups for rollout in group.scored),
        "tokens/trained": num_trained,
        "tokens/wasted": sum(rollout.size for group in groups for rollout in group.rollouts) - num_trained,
        "rollouts/trained": sum(len(group.trainable) for group in trained),
        "rollouts/failed": sum(rollout.failure is not None for group in groups for rollout in group.rollouts),
    }
    metrics |= {name: means[name] for name in (TEACHER_KL, *_TOOLS) if name in means}
    for state in (State.TRAINED, State.FILTERED, State.FAILED, State.EXPIRED):
        metrics[f"groups/{state}"] = outcomes[state]
    for env in sorted({group.draw.env for group in trained}):
        own = [group for group in trained if group.draw.env == env]
        summary = {"groups": len(own)} | rollout_metrics([rollout for group in own for rollout in group.scored])
        metrics |= {f"env/{env}/{name}": value for name, value in summary.items()}
    return metrics


def split_gap(metrics: dict[str, float], mismatch: float | None) -> dict[str, float]:
    """A step's gap as the part that servers and trainer show on the same weights, and the rest, which staleness adds.

    `mismatch` is from the last check of the servers. In a step with no stale group, the whole gap is that part.
    """
    if (gap := metrics.get("logprob_gap/mean")) is None or mismatch is None:
        return {}
    mismatch = min(gap, mismatch) if metrics["staleness/max"] else gap
    return {"logprob_gap/mismatch": mismatch, "logprob_gap/staleness": gap - mismatch}


def buffer_metrics(buffer: Buffer) -> dict[str, float]:
    metrics: dict[str, float] = {f"buffer/{state}": count for state, count in buffer.counts().items()}
    for env, pools in buffer.pools.items():
        metrics |= {f"env/{env}/pool/{name}": size for name, size in pools.sizes.items()}
    return metrics


def meaningful(metrics: dict[str, float], config: Config) -> dict[str, float]:
    """A step's metrics without those of rewards in a run that has none, or of sampling in a supervised one."""
    has_rewards = not config.supervised and any(env.may_give_rewards or config.needs_rewards for env in config.env)
    unused = [_OF_REWARDS] * bool(config.env and not has_rewards) + [_OF_SAMPLING] * config.supervised
    return {key: value for key, value in metrics.items() if not any(each.fullmatch(key) for each in unused)}
