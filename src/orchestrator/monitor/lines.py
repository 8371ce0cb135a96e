"""A step's or an evaluation's metrics as one plain line."""

from collections.abc import Mapping
from typing import Any

HEADLINES = ("reward", "teacher/kl", "loss")  # what a run is judged by is the first of these that it has


def headline(metrics: Mapping[str, Any], prefix: str = "") -> tuple[str, str] | None:
    """The name and the key of that metric, for a step or, with the prefix "eval/NAME/", for an evaluation."""
    keys = {name: prefix + name for name in HEADLINES} | ({} if prefix else {"reward": "reward/mean"})
    return next(((name, key) for name, key in keys.items() if metrics.get(key) is not None), None)


def progress_line(step: int, last_step: int, metrics: dict[str, float]) -> str:
    shown = {
        "reward": ("reward/mean", ".3f"),
        "teacher/kl": ("teacher/kl", ".3f"),
        **({"loss": ("loss", ".4f")} if headline(metrics) == ("loss", "loss") else {}),
        "length": ("length/mean", ".1f"),
        "staleness": ("staleness/max", ".0f"),
        "gap": ("logprob_gap/mean", ".1e"),
        "grad": ("grad_norm", ".2f"),
    }
    parts = [f"{name} {metrics[key]:{form}}" for name, (key, form) in shown.items() if key in metrics]
    losses = {f"groups {name}": f"groups/{name}" for name in ("filtered", "failed", "expired")}
    losses["rollouts failed"] = "rollouts/failed"
    parts += [f"{name} {metrics[key]}" for name, key in losses.items() if metrics[key]]
    if metrics.get("update_skipped"):
        parts.append("no update: the gradient is " + ("zero" if metrics["grad_norm"] == 0 else "not finite"))
    return "  ".join([f"step {step}/{last_step}", *parts, f"{metrics['time/step']:.1f} s"])


def evaluation_line(step: int, envs: list[str], metrics: dict[str, float]) -> str:
    def part(env: str) -> str:
        failed = metrics[f"eval/{env}/failed"]
        name, key = headline(metrics, f"eval/{env}/") or ("", "")
        title = env if name == "reward" else f"{env} {name}"
        return f"{title} {metrics[key]:.3f}" + (f" without {failed:.0f} failed" if failed else "")

    return f"eval at step {step}: {', '.join(map(part, envs))}"
