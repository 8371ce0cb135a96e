"""A step's or an evaluation's metrics as one plain line."""


def progress_line(step: int, last_step: int, metrics: dict[str, float]) -> str:
    shown = {
        "reward": ("reward/mean", ".3f"),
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
        return f"{env} {metrics[f'eval/{env}/reward']:.3f}" + (f" without {failed:.0f} failed" if failed else "")

    return f"eval at step {step}: {', '.join(map(part, envs))}"
