"""A step's groups as numbers."""

from collections import Counter, defaultdict
from statistics import fmean

from orchestrator.buffer.buffer import Buffer
from orchestrator.buffer.groups import Group, State
from orchestrator.rollouts.rollout import Rollout


def rollout_metrics(scored: list[Rollout]) -> dict[str, float]:
    metrics = {
        "reward": fmean(rollout.reward for rollout in scored if rollout.reward is not None),
        "length": fmean(rollout.size for rollout in scored),
        "truncated": fmean(rollout.is_truncated for rollout in scored),
        "turns": fmean(rollout.num_turns for rollout in scored),
    }
    named = defaultdict(list)
    for rollout in scored:
        for kind, values in (("reward", rollout.reward_parts), ("metric", rollout.metrics)):
            for name, value in values.items():
                named[f"{kind}/{name}"].append(value)
    metrics |= {name: fmean(values) for name, values in named.items()}
    return metrics


def group_metrics(step: int, groups: list[Group]) -> dict[str, float]:
    trained = [group for group in groups if group.state is State.TRAINED]
    means = rollout_metrics([rollout for group in trained for rollout in group.scored])
    staleness = [step - 1 - group.version for group in trained if group.version is not None]
    num_trained = sum(rollout.size for group in trained for rollout in group.trainable)
    outcomes = Counter(group.state for group in groups)
    metrics = {
        "reward/mean": means["reward"],
        "reward/unfiltered": fmean(reward for group in groups for reward in group.rewards),
        "staleness/mean": fmean(staleness),
        "staleness/max": max(staleness),
        "length/mean": means["length"],
        "truncated/mean": means["truncated"],
        "tokens/trained": num_trained,
        "tokens/wasted": sum(rollout.size for group in groups for rollout in group.rollouts) - num_trained,
        "rollouts/trained": sum(len(group.trainable) for group in trained),
        "rollouts/failed": sum(rollout.failure is not None for group in groups for rollout in group.rollouts),
    }
    for state in (State.TRAINED, State.FILTERED, State.FAILED, State.EXPIRED):
        metrics[f"groups/{state}"] = outcomes[state]
    for env in sorted({group.draw.env for group in trained}):
        own = [group for group in trained if group.draw.env == env]
        summary = {"groups": len(own)} | rollout_metrics([rollout for group in own for rollout in group.scored])
        metrics |= {f"env/{env}/{name}": value for name, value in summary.items()}
    return metrics


def buffer_metrics(buffer: Buffer) -> dict[str, float]:
    metrics: dict[str, float] = {f"buffer/{state}": count for state, count in buffer.counts().items()}
    for env, pools in buffer.pools.items():
        metrics |= {f"env/{env}/pool/{name}": size for name, size in pools.sizes.items()}
    return metrics
