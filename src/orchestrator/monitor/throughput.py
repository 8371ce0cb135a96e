"""A stretch of steps as rates and shares, for the end of a simulated run and for the planner."""

from dataclasses import dataclass
from statistics import fmean
from typing import Self

from orchestrator.monitor.metrics_file import is_step
from orchestrator.servers.server import Server
from shared.runtime.logs import log
from shared.runtime.teardown import Teardown


@dataclass(frozen=True)
class Throughput:
    """The means over some steps."""

    step_seconds: float
    generated: float  # tokens a second
    trained: float  # tokens a second
    wasted: float  # the share of the tokens in ended rollouts that was not trained
    trainer_idle: float  # shares of the time
    trainer_waits_for_rollouts: float
    servers_idle: float
    servers_paused: float
    load: float  # rollouts in flight on a server
    mean_staleness: float
    max_staleness: float

    @classmethod
    def of(cls, steps: list[dict[str, float]]) -> Self:
        total = {name: sum(step[name] for step in steps) for name in steps[0] if name.startswith(("time/", "tokens/"))}
        seconds = total["time/step"] or float("inf")
        return cls(
            step_seconds=total["time/step"] / len(steps),
            generated=total["tokens/generated"] / seconds,
            trained=total["tokens/trained"] / seconds,
            wasted=total["tokens/wasted"] / (total["tokens/wasted"] + total["tokens/trained"]),
            trainer_idle=max(0, 1 - total["time/trainer"] / seconds),
            trainer_waits_for_rollouts=total["time/wait_rollouts"] / seconds,
            servers_idle=total["time/servers_idle"] / seconds,
            servers_paused=total["time/servers_paused"] / seconds,
            load=sum(step["servers/load"] * step["time/step"] for step in steps) / seconds,
            mean_staleness=fmean(step["staleness/mean"] for step in steps),
            max_staleness=max(step["staleness/max"] for step in steps),
        )


class Summary:
    """Collects a simulated run's steps, and logs what they come to when it ends."""

    def __init__(self, servers: list[Server], teardown: Teardown) -> None:
        self._servers, self._steps = servers, list[dict[str, float]]()
        teardown.push("summing up", self._log)

    def on_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self._steps += [metrics] * is_step(metrics)

    async def _log(self) -> None:
        if self._steps:
            log.info(describe(self._steps, self._servers))


def describe(steps: list[dict[str, float]], servers: list[Server]) -> str:
    rates, seconds = Throughput.of(steps), sum(step["time/step"] for step in steps) or float("inf")

    def waited(share: float) -> str:
        return f"{share * seconds:.1f} s ({share:.0%})"

    lines = [
        f"Simulated {len(steps)} steps at {rates.step_seconds:.2f} s a step",
        f"  tokens a second: {rates.trained:,.0f} trained, and {rates.generated:,.0f} generated, evaluations included",
        f"  staleness: mean {rates.mean_staleness:.2f}, max {rates.max_staleness:.0f}",
        f"  the trainer waited {waited(rates.trainer_idle)}, of which {waited(rates.trainer_waits_for_rollouts)} for "
        "rollouts and the rest for syncs and evaluations",
        f"  a server waited {waited(rates.servers_idle)} for work, and was paused {waited(rates.servers_paused)}",
    ]
    for server in servers:
        used = server.usage.totals()
        load = used["load"] / used["seconds"]
        lines.append(f"  {server.url}: {load:.1f} rollouts in flight, {used['tokens']:,.0f} tokens in all")
    return "\n".join(lines)
