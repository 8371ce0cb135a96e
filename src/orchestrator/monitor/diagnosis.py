"""Naming what is wrong with a run, and the key to change, from its metrics alone.

Each rule returns its advice, or None. docs/diagnosis.md lists them with their thresholds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, takewhile
from operator import itemgetter
from statistics import NormalDist, fmean, median
from typing import Any

from orchestrator.monitor.lines import DISTILLATION_KL
from orchestrator.monitor.metrics_file import INHERITED, SETUP, is_evaluation, is_step, num_missing, setup_key
from orchestrator.rewards.opposition import OPPOSED
from shared.runtime.logs import log

Lines = list[dict[str, Any]]

NEARLY_ALL = 0.95  # of rollouts or groups
GAP_OF_A_JUMP, LARGE_GAP, LARGE_MISMATCH = 1.0, 0.25, 0.02  # in log-probability
LARGE_CLIPPED_SHARE = 0.3
LOW_ENTROPY = 0.15
STANDARD_ERRORS = 2.5  # by which the second of two evaluations must have fallen
COLLAPSED, RISE_TO_COLLAPSE = 0.8, 0.3  # in the share of replies to different problems that are the same text
RISE_TO_FEW_TEXTS = 0.2  # in that share, where the replies also ignore the problem and are paid for it
LOW_KAPPA = 0.15  # replies to one problem agree hardly more than those to different problems
GAIN_IN_DEVIATIONS = 5  # of the reward between different texts
RARE_LABEL = 1 / 21  # of a healthy task's problems, at least this share is taken to need another text than the rest
FALSE_ALARM = 0.001  # the chance that a run draws so few of those that it seems to have collapsed
MIN_STEPS, MIN_PAIRS = 5, 40  # of problems in a window, so that a task with two answers does not collapse by chance
MANY_FAILURES, RISE_IN_ERRORS = 0.1, 4  # a share of the rollouts, and by how much it must have grown
LARGE_WAIT = 0.75  # of the steps' time
PATIENCE = 10  # steps, for what may be only a slow start
MIN_WINDOW, MAX_WINDOW = 3, 50  # steps
LONG_RUN = 60  # steps, after which a gain at the start no longer counts as learning now
MIN_GROUPS = 12  # in a window, for its standard error to mean something
FALL_IN_ERRORS, FALL_IN_DEVIATIONS = 4, 0.4  # the first rules out chance, and the second a fall too small to matter

BROKEN, FALLEN = "The updates have broken the model", "The reward has fallen"
UNUSED_ADAPTER = "A role's adapter is unused"


def values_of(lines: Lines, key: str) -> list[float]:
    return [line[key] for line in lines if line.get(key) is not None and math.isfinite(line[key])]


def mean_of(lines: Lines, key: str) -> float:
    """NaN if no line has the key. Every comparison with that is false, so a rule that lacks a metric stays quiet."""
    return fmean(values_of(lines, key) or [math.nan])


def has_updated(steps: Lines) -> bool:
    """A parent's steps do not count for a branch."""
    return any(not (step.get("update_skipped") or step.get(INHERITED)) and step.get("lr") != 0 for step in steps)


def since_last_change(lines: Lines, key: str) -> Lines:
    """The last lines that agree on this hash of their setup."""
    return list(takewhile(lambda line: line.get(key) == lines[-1].get(key), reversed(lines)))[::-1]


@dataclass(frozen=True)
class Trends:
    """Means over a window at either end of the run, which is a quarter of its steps."""

    lines: Lines

    @cached_property
    def steps(self) -> Lines:
        """Since the task last changed."""
        return since_last_change(list(filter(is_step, self.lines)), SETUP)

    @cached_property
    def evaluations(self) -> Lines:
        return list(filter(is_evaluation, self.lines))

    @property
    def window(self) -> int:
        return min(MAX_WINDOW, max(MIN_WINDOW, len(self.steps) // 4))

    def early(self, key: str) -> float:
        return mean_of(self.steps[: self.window], key)

    def late(self, key: str) -> float:
        return mean_of(self.steps[-self.window :], key)

    @property
    def truncated(self) -> float:
        """The share now, with the filtered groups if the run has counted them."""
        share = self.late("truncated/unfiltered")
        return self.late("truncated/mean") if math.isnan(share) else share

    @cached_property
    def is_contest(self) -> bool:
        """One role's gain is another's loss, so the mean reward need not rise as the model learns."""
        return mean_of(self.steps, "reward/opposition") > OPPOSED

    @cached_property
    def lost_peak(self) -> Lines:
        """The window with the highest reward, if the last one is far below it. Otherwise no steps."""
        rewards, size = values_of(self.steps, "reward/unfiltered"), self.window
        num_groups = size * mean_of(self.steps, "groups/trained")
        if self.is_contest:
            return []
        if len(rewards) != len(self.steps) or len(rewards) < 2 * size or not num_groups >= MIN_GROUPS:
            return []
        sums = [0, *accumulate(rewards)]
        start = max(reversed(range(len(rewards) - 2 * size + 1)), key=lambda first: sums[first + size] - sums[first])
        peak = self.steps[start : start + size]
        between_steps = math.sqrt(fmean((after - before) ** 2 for before, after in pairwise(rewards)) / 2)
        deviation = math.hypot(mean_of(self.steps, "reward/std"), between_steps)
        error = deviation * math.sqrt(2 / num_groups)
        fall = mean_of(peak, "reward/unfiltered") - self.late("reward/unfiltered")
        return peak if fall > max(FALL_IN_ERRORS * error, FALL_IN_DEVIATIONS * deviation) else []

    def reward_rose_since(self, step: int) -> bool:
        """By more than its standard error, with each group as one sample."""
        num_before = sum(line["step"] <= step for line in self.steps)
        before = self.steps[: max(num_before, self.window)][-self.window :]
        errors = [
            mean_of(steps, "reward/std") / math.sqrt(sum(values_of(steps, "groups/trained")) or 1)
            for steps in (before, self.steps[-self.window :])
        ]
        return self.late("reward/unfiltered") - mean_of(before, "reward/unfiltered") > math.hypot(*errors)

    @property
    def is_stalled(self) -> bool:
        """The run has rewards, and they are not rising."""
        since = self.steps[len(self.steps) // 2 - 1]["step"] if len(self.steps) >= LONG_RUN else 0
        return math.isfinite(self.late("reward/std")) and not (self.is_contest or self.reward_rose_since(since))

    def evaluated(self, metric: str) -> dict[str, Lines]:
        """For each evaluation environment that has the metric, the evaluations that give it whole in today's setup."""
        keys = {key for line in self.evaluations[-1:] for key in line if key.split("/")[::2] == ["eval", metric]}
        found = {
            key: [line for line in self.evaluations if values_of([line], key) and not num_missing(line, key)]
            for key in sorted(keys)
        }
        return {
            key: since_last_change(lines, setup_key(key))
            for key, lines in found.items()
            if key.count("/") == 2 and lines
        }


@dataclass(frozen=True)
class Replies:
    """How alike one environment's replies are over some steps."""

    env: str
    steps: Lines

    @cached_property
    def across(self) -> float:
        """The chance that replies to two problems are the same text."""
        return mean_of(self.steps, f"env/{self.env}/identical")

    @property
    def other_share(self) -> float:
        """Of the replies, the share that is not the commonest text, if there are two texts. With more, it is less."""
        return (1 - math.sqrt(max(0, 2 * self.across - 1))) / 2

    @property
    def num_problems(self) -> float:
        return sum(max(2, step.get(f"env/{self.env}/groups", 0)) for step in self.steps)

    @property
    def kappa(self) -> float:
        """Fleiss's: 1 if the problem decides the reply, and 0 if it has no say. NaN for one text, or groups of one."""
        within = mean_of(self.steps, f"env/{self.env}/identical_within")
        return (within - self.across) / (1 - self.across) if self.across < 1 else math.nan

    def is_paid_for_any_text(self, early: "Replies") -> bool:
        """Tells a few texts that hack a reward from the few labels of a healthy task.

        A model that knows the labels has a high kappa. One that only guesses them has not, but its different texts
        get rewards that are far apart. Only pairs that differ count for that, so it holds however rare they are.
        """
        gain = mean_of(self.steps, "reward/unfiltered") - mean_of(early.steps, "reward/unfiltered")
        variance = fmean([each**2 for each in values_of(self.steps, "reward/std")] or [math.nan])
        return self.kappa < LOW_KAPPA and gain > GAIN_IN_DEVIATIONS * math.sqrt(variance / (1 - self.across))


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong."""

    title: str
    advice: str

    def __str__(self) -> str:
        return f"{self.title}: {self.advice}"


def _broken_by_updates(run: Trends) -> str | None:
    first, key = run.steps[:1], "reward/unfiltered"
    if not has_updated(run.steps[:-1]) or not run.late(key) <= mean_of(first, key):
        return None
    entropy, first_entropy = run.late("entropy/mean"), mean_of(first, "entropy/mean")
    gap = max(values_of(run.steps, "logprob_gap/staleness"), default=0)
    if gap > GAP_OF_A_JUMP and not run.is_contest:
        sign = f"log-probabilities moved by {gap:.1f} between sampling and training"
    elif run.late("reward/equal_share") >= NEARLY_ALL and 0 < first_entropy < entropy / 3:
        sign = f"entropy jumped from {first_entropy:.2g} to {entropy:.2g}"
    elif len(run.steps) < PATIENCE and 0 <= entropy < first_entropy / 10 and run.late(key) < mean_of(first, key):
        sign = f"entropy fell from {first_entropy:.2g} to {entropy:.2g} within {len(run.steps)} steps"
    else:
        return None
    return (
        f"{sign}, and the reward went from {mean_of(first, key):.3g} to {run.late(key):.3g}. Lower trainer.optim.lr, "
        f"which was {max(values_of(run.steps, 'lr')):g}, tenfold or more, and start again."
    )


def _truncation(run: Trends) -> str | None:
    gives_no_signal = run.late("reward/equal_share") >= NEARLY_ALL
    is_in_vain = len(run.steps) >= 2 * PATIENCE and run.is_stalled
    is_solved = gives_no_signal and run.reward_rose_since(0)
    if is_solved or not (run.truncated >= NEARLY_ALL and (gives_no_signal or is_in_vain)):
        return None
    return (
        f"{run.truncated:.0%} of the rollouts reach a limit before they end, and the reward does not rise. Raise "
        "sampling.max_tokens, or else model.seq_len or the environment's max_turns."
    )


def _fallen_reward(run: Trends) -> str | None:
    if not (peak := run.lost_peak):
        return None
    key, step = "reward/unfiltered", peak[-1]["step"]
    return (
        f"it was {mean_of(peak, key):.3g} up to step {step}, and is now {run.late(key):.3g}. Unless the data or the "
        f"reward changed there, go back to a checkpoint from step {step} or before with ckpt.start_from, and lower "
        f"trainer.optim.lr from {mean_of(peak, 'lr'):g} or set trainer.loss.kl_weight."
    )


def _flat_reward(run: Trends) -> str | None:
    if len(run.steps) < 10 * PATIENCE or not run.is_stalled or run.reward_rose_since(0):
        return None
    return (
        f"it was {run.early('reward/unfiltered'):.3g} at first, and is {run.late('reward/unfiltered'):.3g} after "
        f"{len(run.steps)} steps. Check with `tandem rollouts` that the better replies get the higher rewards. If they "
        "do, raise trainer.optim.lr or groups_per_step."
    )


def _constant_rewards(run: Trends) -> str | None:
    share, reward = run.late("reward/equal_share"), run.late("reward/unfiltered")
    if not share >= NEARLY_ALL or values_of(run.steps[-1:], DISTILLATION_KL):
        return None
    also = f" Also, {run.truncated:.0%} of the replies are cut off, so sampling.max_tokens may be too low."
    also = also if run.truncated > 0.5 else ""
    if run.is_contest:
        return (
            f"in {share:.0%} of the groups every episode ends the same way for each role, and such a group has no "
            "gradient. One side may have found a sure win: evaluate against a fixed opponent. Otherwise raise "
            f"group_size or sampling.temperature.{also}"
        )
    if not any(values_of(run.steps, "reward/std")) and len(set(values_of(run.steps, "reward/unfiltered"))) == 1:
        return (
            f"every rollout has had a reward of {reward:g}, so there is nothing to learn from. Try the environment's "
            "`reward` with `tandem check`, and read some replies with `tandem rollouts`. If the reward is right, the "
            f"problems are too hard or too easy for this model.{also}"
        )
    if run.reward_rose_since(0):
        is_over = len(run.steps) >= 4 * PATIENCE and share == 1
        return (
            "the model has learnt what these problems can teach. Stop, or give it harder `data`." if is_over else None
        )
    return (
        f"in {share:.0%} of the groups all rollouts get the same reward, and such a group has no gradient. Raise "
        f"group_size or sampling.temperature, or use problems that the model solves some of the time.{also}"
    )


def _entropy_collapse(run: Trends) -> str | None:
    before, now = run.early("entropy/mean"), run.late("entropy/mean")
    if not (0 <= now < min(LOW_ENTROPY, before / 5) and run.is_stalled):
        return None
    return (
        f"it fell from {before:.2g} to {now:.2g} and the reward is not rising, so the model has stopped trying other "
        "replies. Lower trainer.optim.lr, set trainer.loss.kl_weight, or raise sampling.temperature."
    )


def _growing_mismatch(run: Trends) -> str | None:
    before, now = run.early("logprob_gap/mismatch"), run.late("logprob_gap/mismatch")
    if not (now > LARGE_MISMATCH and now > 3 * before):
        return None
    return (
        f"on the same weights, their log-probabilities differ by {now:.2g}, up from {before:.2g}. Set model.dtype = "
        '"float32", and remove inference.quantization or any quantization in inference.vllm_args.'
    )


def _off_policy(run: Trends) -> str | None:
    gap, clipped = run.late("logprob_gap/staleness"), run.late("clipped/share")
    signs = [f"staleness moves log-probabilities by {gap:.2g}"] * (gap > LARGE_GAP)
    signs += [f"the loss masks or clips {clipped:.0%} of what it could train on"] * (clipped > LARGE_CLIPPED_SHARE)
    return f"{', and '.join(signs)}. Lower trainer.optim.lr or buffer.max_staleness." if signs else None


def _errors_for_a_fall(num_evaluations: int) -> float:
    """The nth look compares n pairs. With 1 / n³ of the first look's chance for each, all add up to 1% of runs."""
    chance = NormalDist().cdf(-STANDARD_ERRORS) / max(1, num_evaluations - 1) ** 3
    return -NormalDist().inv_cdf(chance)


def _evaluation_falls(run: Trends) -> str | None:
    for key, lines in run.evaluated("reward").items():
        if mean_of(lines, key.removesuffix("reward") + "opposition") > OPPOSED:
            continue
        best, last = max(lines, key=itemgetter(key)), lines[-1]
        error = math.hypot(*(mean_of([each], key.removesuffix("reward") + "stderr") for each in (best, last)))
        if best[key] - last[key] > _errors_for_a_fall(len(lines)) * error and not run.lost_peak:
            is_hacked = run.reward_rose_since(best["step"])
            contrast = ", while the training reward rose. That is a sign of reward hacking" if is_hacked else ""
            return (
                f"{key} fell from {best[key]:.3g} at step {best['step']} to {last[key]:.3g}{contrast}. Read "
                "`tandem rollouts --eval` for a reward that is being gamed, add data or trainer.loss.kl_weight, and "
                f'set ckpt.keep_best = "{key}".'
            )
    for key, lines in run.evaluated("loss").items():
        best, last = min(lines, key=itemgetter(key)), lines[-1]
        if last[key] > 1.2 * best[key] and run.late("loss") < run.early("loss"):
            return (
                f"{key} rose from {best[key]:.3g} at step {best['step']} to {last[key]:.3g}, while the training loss "
                f'fell. Lower epochs or max_steps, or add data, and set ckpt.keep_best = "{key}".'
            )
    return None


def _collapsed_replies(run: Trends) -> str | None:
    keys = {key for step in run.steps[-run.window :] for key in step if key.split("/")[::2] == ["env", "identical"]}
    for key in [] if run.is_contest else sorted(keys):
        env, steps = key.split("/")[1], [step for step in run.steps if key in step]
        pairs = accumulate(max(1, math.comb(int(step.get(f"env/{env}/groups", 0)), 2)) for step in reversed(steps))
        fewest = 1 + sum(count < MIN_PAIRS for count in pairs)
        size = max(MIN_STEPS, fewest)
        early, late = Replies(env, steps[:size]), Replies(env, steps[-size:])
        at_first = min(early.across, Replies(env, steps[:fewest]).across)  # a collapse can be over within `early`
        if len(steps) < 2 * size or not late.across - at_first >= RISE_TO_FEW_TEXTS:
            continue
        if _is_one_text(steps, early, at_first) if late.across >= COLLAPSED else late.is_paid_for_any_text(early):
            return (
                f"in {env}, replies to different problems are the same text {late.across:.0%} of the time, up from "
                f"{at_first:.0%}. Unless one answer fits them all, that is a sign of reward hacking. Read the text "
                "with `tandem rollouts`, score it with `tandem check --reply`, and make the `reward` pay less for it."
            )
    return None


def _is_one_text(steps: Lines, early: Replies, at_first: float) -> bool:
    """Whether one text has ruled for too long to be the common label of a healthy task.

    Until a problem with another label is drawn, such a task has the very metrics of a collapse. So this looks further
    and further back, for a stretch in which that problem would have come.
    """
    env, size = early.env, len(early.steps)
    num_problems = Replies(env, steps).num_problems
    while size <= len(steps) - len(early.steps) and (late := Replies(env, steps[-size:])).across >= COLLAPSED:
        before = Replies(env, [step for step in steps[:-size] if step[f"env/{env}/identical"] > 0.5])
        rare = min(RARE_LABEL, before.other_share) if before.kappa >= LOW_KAPPA else RARE_LABEL
        # A stretch can begin after each rare problem of the run, so they all share the chance of a false alarm.
        too_small = FALSE_ALARM / max(1, num_problems * rare)
        has_no_others = _chance_of_at_most(late.other_share, rare, late.num_problems) < too_small
        if has_no_others and late.across - at_first >= RISE_TO_COLLAPSE and not late.kappa >= LOW_KAPPA:
            return True
        if _chance_of_at_most(0, rare, late.num_problems) < too_small and late.is_paid_for_any_text(early):
            return True
        size += 1 + size // 8
    return False


def _chance_of_at_most(share: float, expected: float, num_draws: float) -> float:
    """That so small a share of the draws comes up, if each has the chance `expected`. This is Chernoff's bound."""
    if share >= expected:
        return 1
    outcomes = ((share, expected), (1 - share, 1 - expected))
    return math.exp(-num_draws * sum(seen * math.log(seen / chance) for seen, chance in outcomes if seen))


def _growing_failures(run: Trends) -> str | None:
    """A group is one sample, since its rollouts tend to fail together. The median passes over a short outage."""
    steps = [step for step in run.steps if step.get("groups/trained") and "rollouts/trained" in step]
    if len(steps) < 2 * run.window:
        return None
    group_size = max(1, *(step["rollouts/trained"] / step["groups/trained"] for step in steps))
    early, late = steps[: run.window], steps[-run.window :]
    shares = [min(1, step.get("rollouts/failed", 0) / (group_size * _num_groups([step]))) for step in early + late]
    before, now = fmean(shares[: run.window]), min(fmean(shares[run.window :]), median(shares[run.window :]))
    error = math.sqrt(fmean(shares) * (1 - fmean(shares)) * (1 / _num_groups(early) + 1 / _num_groups(late)))
    if not (now >= MANY_FAILURES and now > 2 * before and now - before > RISE_IN_ERRORS * error):
        return None
    return (
        f"about {now:.0%} of the rollouts fail, up from {before:.0%}. The model may have found replies that the reward "
        "cannot score, which is a sign of reward hacking. The report lists the reasons. Make the `reward` give such "
        "replies a low score."
    )


def _num_groups(steps: Lines) -> float:
    return sum(sum(values_of(steps, f"groups/{state}")) for state in ("trained", "filtered", "failed", "expired"))


def _length_explosion(run: Trends) -> str | None:
    before, now, truncated = run.early("length/mean"), run.late("length/mean"), run.late("truncated/mean")
    if not (now > 2.5 * before and (run.is_stalled or truncated > run.early("truncated/mean") + 0.2)):
        return None
    return (
        f"replies grew from {before:.0f} to {now:.0f} tokens, and {truncated:.0%} are cut off. Set "
        "advantage.overlong_share, and check that the reward does not pay for length."
    )


def _unused_adapter(run: Trends) -> str | None:
    counts = [key for key in run.steps[-1] if key.startswith("role/") and key.endswith("/tokens/trained")]
    unused = [key.split("/")[1] for key in counts if not any(values_of(run.lines, key))]
    if not unused:
        return None
    return (
        f"no trained call has named {' or '.join(unused)}, so its adapter has learnt nothing. A call's `model` must "
        f"be spelt as in [roles.{unused[0]}]. A `to_samples` of your own must use `samples_of`."
    )


def _waiting(run: Trends, key: str) -> float:
    """As a share of the time. The first step is left out, since it always waits."""
    steps = run.steps[1:][-max(PATIENCE, run.window) :] if len(run.steps) >= PATIENCE else []
    has_servers = bool(values_of(steps, "time/servers_idle"))
    return mean_of(steps, key) / (mean_of(steps, "time/step") or math.inf) if has_servers else 0


def _slow_generation(run: Trends) -> str | None:
    if not (share := _waiting(run, "time/wait_rollouts")) >= LARGE_WAIT:
        return None
    remedy = (
        "The servers are mostly idle too, so raise buffer.max_staleness, or speed up the rewards, tools or agent."
        if _waiting(run, "time/servers_idle") >= 0.5
        else "Add servers, or lower sampling.max_tokens. `tandem plan` predicts the gain."
    )
    return f"the trainer waits for rollouts {share:.0%} of the time. {remedy}"


def _slow_training(run: Trends) -> str | None:
    if not ((share := _waiting(run, "time/servers_idle")) >= LARGE_WAIT and _waiting(run, "time/trainer") >= 0.5):
        return None
    return f"the servers wait {share:.0%} of the time. Raise trainer.ranks, set model.lora, or use fewer servers."


# Of the rules in one table only the first that applies is reported, since it explains those after it.
_RULES: list[dict[str, Callable[[Trends], str | None]]] = [
    {
        BROKEN: _broken_by_updates,
        "Lengths are exploding": _length_explosion,
        "Replies are cut off": _truncation,
        FALLEN: _fallen_reward,
        "Entropy has collapsed": _entropy_collapse,
        "Rewards are constant": _constant_rewards,
        "Training is too far off-policy": _off_policy,
        "The reward is not rising": _flat_reward,
    },
    {"Servers and trainer are drifting apart": _growing_mismatch},
    {"Held-out results are getting worse": _evaluation_falls},
    {"Replies have collapsed to one text": _collapsed_replies},
    {"More and more rollouts fail": _growing_failures},
    {"Generation is the bottleneck": _slow_generation, "The trainer is the bottleneck": _slow_training},
]
_RULES_WITHOUT_TRENDS = [{UNUSED_ADAPTER: _unused_adapter}]


def diagnose(lines: Lines) -> list[Finding]:
    """What is wrong as of the last of these lines of `metrics.jsonl`."""
    run = Trends(lines)
    if not run.steps:
        return []
    is_too_early = len(run.steps) < MIN_WINDOW and has_updated(run.steps)  # for trends
    rules = _RULES_WITHOUT_TRENDS if is_too_early else _RULES + _RULES_WITHOUT_TRENDS
    tables = [(Finding(title, advice) for title, rule in each.items() if (advice := rule(run))) for each in rules]
    return [finding for findings in tables if (finding := next(findings, None))]


class LiveDiagnosis:
    """Warns of each finding once, when it first applies."""

    def __init__(self, history: Lines) -> None:
        self._lines, self._warned = list(history), set[str]()
        self._last_step = max((line["step"] for line in filter(is_step, history)), default=0)

    def on_metrics(self, step: int, metrics: dict[str, float]) -> None:
        if is_step(metrics):
            if step <= self._last_step:  # a new trainer takes steps again
                self._lines = [line for line in self._lines if line["step"] < step]
            self._last_step = step
        self._lines.append({"step": step, **metrics})
        is_due = step % (1 + step // 100) == 0 or not is_step(metrics)  # a look takes longer as the run grows
        for finding in diagnose(self._lines) if is_due and len(Trends(self._lines).steps) >= MIN_WINDOW else []:
            if finding.title not in self._warned:
                self._warned.add(finding.title)
                log.warning(f"Diagnosis at step {step}. {finding}")
