"""The numbers that a step has under any algorithm."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from statistics import fmean

from orchestrator.buffer.buffer import Buffer
from orchestrator.buffer.groups import Group, State
from orchestrator.buffer.screening import SCREENED_OUT, SKIPPED
from orchestrator.rewards.summary import TOOL_METRICS, episode_metrics, trained_by_env
from orchestrator.training.weight_sync import WeightSync


def step_metrics(buffer: Buffer, groups: list[Group], sync: WeightSync | None, gap: float | None) -> dict[str, float]:
    """`groups` ended in the buffer's last step. With no `sync`, nothing was sampled. `gap` is the trainer's."""
    trained = [group for group in groups if group.state is State.TRAINED]
    scored = [rollout for group in trained for rollout in group.scored]
    means, outcomes = episode_metrics(scored), Counter(group.state for group in groups)
    num_trained = sum(rollout.size for group in trained for rollout in group.trainable)
    metrics = {
        "length/mean": means["length"],
        "length/max": max(rollout.size for rollout in scored),
        "tokens/trained": num_trained,
        "tokens/wasted": sum(rollout.size for group in groups for rollout in group.rollouts) - num_trained,
        "rollouts/trained": sum(len(group.trainable) for group in trained),
        "rollouts/failed": sum(rollout.failure is not None for group in groups for rollout in group.rollouts),
    }
    metrics |= {name: means[name] for name in TOOL_METRICS if name in means}
    for state in (State.TRAINED, State.FILTERED, State.FAILED, State.EXPIRED):
        metrics[f"groups/{state}"] = outcomes[state]
    if buffer.screening:
        reasons = Counter(group.reason for group in groups)
        metrics |= {"groups/screened_out": reasons[SCREENED_OUT], "groups/skipped": reasons[SKIPPED]}
    for env, own in trained_by_env(groups).items():
        summary = {"groups": sum(group.draw.env == env for group in trained)} | episode_metrics(own)
        metrics |= {f"env/{env}/{name}": value for name, value in summary.items() if sync or name != "truncated"}
    metrics |= {f"buffer/{state}": count for state, count in buffer.counts().items()}
    for env, pools in buffer.pools.items():
        metrics |= {f"env/{env}/pool/{name}": size for name, size in pools.sizes.items()}
    if not sync:
        return metrics

    staleness = [buffer.step - 1 - group.version for group in trained if group.version is not None]
    metrics |= {
        "staleness/mean": fmean(staleness),
        "staleness/max": max(staleness),
        "truncated/mean": means["truncated"],
        "truncated/unfiltered": fmean(rollout.is_truncated for group in groups for rollout in group.scored),
    }
    metrics |= identical_shares(groups)
    if gap is not None and sync.mismatch is not None:
        # The part that servers and trainer show on the same weights is from the last check. Staleness adds the rest.
        mismatch = min(gap, sync.mismatch) if max(staleness) else gap
        metrics |= {"logprob_gap/mismatch": mismatch, "logprob_gap/staleness": gap - mismatch}
    return metrics


def identical_shares(groups: list[Group]) -> dict[str, float]:
    """For each environment, the chance that two replies of one role are the same text.

    Replies to one problem are counted apart, since they also agree when the model has solved it.
    """
    replies: dict[str, list[tuple[str, int, str]]] = defaultdict(list)
    for group in groups:
        in_words = (each for each in group.rollouts if each.payload.sequences)
        replies[group.draw.env] += [(each.role, group.draw.problem_id, each.payload.completion) for each in in_words]
    shares = {}
    for env, own in replies.items():
        within, same_within = _num_pairs((role, problem) for role, problem, _ in own), _num_pairs(own)
        if across := _num_pairs(role for role, _, _ in own) - within:
            shares[f"env/{env}/identical"] = (_num_pairs((role, text) for role, _, text in own) - same_within) / across
        if across and within:
            shares[f"env/{env}/identical_within"] = same_within / within
    return shares


def _num_pairs(items: Iterable[Hashable]) -> int:
    """Of equal ones."""
    return sum(math.comb(count, 2) for count in Counter(items).values())
