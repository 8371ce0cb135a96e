"""The plots of metrics over the steps, with the runs overlaid."""

from statistics import fmean
from typing import Any

import plotly.graph_objects as go

from orchestrator.monitor.lines import DISTILLATION_KL
from orchestrator.monitor.metrics_file import is_evaluation, is_step, num_missing
from orchestrator.monitor.report.plotting import colour, dash, label, mark, new_figure, thinned
from orchestrator.monitor.report.runs import Run

MAX_MARKS = 200

_PLOTS = {
    "Reward": ("reward/mean",),
    "Evaluation": ("eval/*/reward",),
    "Loss": ("loss", "eval/*/loss"),
    "Accuracy": ("accuracy", "eval/*/accuracy"),
    "Margin": ("margin", "eval/*/margin"),
    "KL in distillation": (DISTILLATION_KL, f"eval/*/{DISTILLATION_KL}"),
    "Reward by environment": ("env/*/reward",),
    "Reward by part": ("env/*/reward/*",),
    "Reward by role": ("role/*/reward", "eval/*/role/*/reward"),
    "Win rate": ("eval/*/metric/game/win",),
    "Failed rollouts": ("rollouts/failed", "eval/*/failed"),
    "Spread of rewards": ("reward/std", "reward/equal_share"),
    "Identical replies": ("env/*/identical", "env/*/identical_within"),
    "Length in tokens": ("length/mean", "length/max"),
    "Truncated share": ("truncated/mean",),
    "Tool calls a rollout": ("tools/calls", "tools/errors"),
    "Critic": ("critic/loss", "critic/value"),
    "Variance that the critic explains": ("critic/explained_variance",),
    "Entropy": ("entropy/mean",),
    "KL to the starting model": ("kl/mean",),
    "Gradient norm": ("grad_norm",),
    "Log-probability gap": ("logprob_gap/*",),
    "Importance ratio": ("ratio/mean", "ratio/min", "ratio/max"),
    "Clipped or masked share": ("clipped/share",),
    "Staleness": ("staleness/mean", "staleness/max"),
    "Seconds a step": ("time/step",),
}
_OF_AN_ALGORITHM = ("algorithm/*", "eval/*/algorithm/*", "loss/*", "callback/*")
_ONLY_IF_SEVERAL = ("Reward by environment", "Reward by part")
_ONLY_FOR_TEXT = ("Length in tokens", "Truncated share", "Entropy")  # for denoising steps these are constant


def curves(runs: list[Run]) -> dict[str, go.Figure]:
    """By title, for the metrics that some run has."""
    plots = {key: (key,) for run in runs for key in _own_keys(run)} | _PLOTS
    plots = {title: patterns for title, patterns in plots.items() if any(run.keys(patterns) for run in runs)}
    return {title: _plot(runs, title, patterns) for title, patterns in plots.items()}


def plotted_keys(run: Run) -> list[str]:
    """The metrics that its plots show, in their order."""
    shown = {title: run.keys(patterns) for title, patterns in _PLOTS.items() if _shows(run, title)}
    usual = [key for title, keys in shown.items() if len(keys) > (title in _ONLY_IF_SEVERAL) for key in keys]
    return [*_own_keys(run), *usual]


def _own_keys(run: Run) -> list[str]:
    """What a loop or an algorithm of the user's own has logged, but for those that have a plot already."""
    plotted = run.keys(tuple(pattern for each in _PLOTS.values() for pattern in each))
    logged = (key for line in run.lines if not (is_step(line) or is_evaluation(line)) for key in line)
    return [key for key in dict.fromkeys([*logged, *run.keys(_OF_AN_ALGORITHM)]) if key not in ("step", *plotted)]


def _shows(run: Run, title: str) -> bool:
    if title == "Failed rollouts":
        return any(line.get(key) for key in run.keys(_PLOTS[title]) for line in run.lines)
    if title == "Loss":  # that of RL says nothing
        return run.headline == ("loss", "loss")
    return not (title in _ONLY_FOR_TEXT and run.folder.train_images.exists())


def _plot(runs: list[Run], title: str, patterns: tuple[str, ...]) -> go.Figure:
    figure = new_figure("step", hovermode="x unified", showlegend=title == "Evaluation" or len(runs) > 1 or None)
    marks = []
    for run in runs:
        keys = run.keys(patterns) if _shows(run, title) else []
        for number, key in enumerate(keys if len(keys) > (title in _ONLY_IF_SEVERAL) else []):
            name = " ".join([run.name] * (len(runs) > 1) + [key] * (len(keys) > 1 or len(runs) == 1))
            style = {"color": run.colour if len(runs) > 1 else colour(number), "dash": dash(number)}
            _add_curve(figure, run, key, name, style)
        marks += _marks(run) if keys else []
    return figure.update_layout(shapes=marks)


def _add_curve(figure: go.Figure, run: Run, key: str, name: str, style: dict[str, str]) -> None:
    lines = [line for line in run.lines if line.get(key) is not None]
    combine = {"max": max, "min": min}.get(key.rpartition("/")[2], fmean)
    points = thinned([(line["step"], line[key]) for line in lines], combine)
    figure.add_scatter(**points, name=label(name), mode="lines+markers" if len(lines) <= 30 else "lines", line=style)
    if incomplete := [line for line in lines if num_missing(line, key)]:
        figure.add_scatter(
            x=[line["step"] for line in incomplete],
            y=[line[key] for line in incomplete],
            name=label(f"{name}, incomplete"),
            mode="markers",
            marker={"symbol": "x", "size": 11, "color": "#c00000"},
        )


def _marks(run: Run) -> list[dict[str, Any]]:
    return [
        mark(step, run.colour, dash)
        for events, dash in ((run.recoveries, "dot"), (run.changes, "dash"))
        for step in sorted({each["step"] for each in events})[-MAX_MARKS:]
    ]
