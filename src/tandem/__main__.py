"""The `tandem` command: tools around a run. Each imports what it needs, so that `--help` is quick."""

import argparse
import asyncio
import json
import shlex
import sys
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from shared.config.cli import read_config, version_line
from shared.config.live_keys import LIVE_KEYS
from shared.errors import InputError
from shared.runtime.files import is_empty
from shared.runtime.layout import RunFolder, steps_in
from shared.runtime.logs import printable, redirect_terminal
from shared.runtime.processes import large_imports, run_program, without_torch

if TYPE_CHECKING:
    from orchestrator.monitor.rollout_search import Filters

RUN_HELP = "the run's folder, which is its output_dir"


def audit(args: argparse.Namespace) -> int:
    """Check that no problem was lost or repeated and that the staleness bound held. Exits 1 on a breach."""
    from tandem.audit import audit

    result = audit(args.run_dir)
    print(printable(str(result)))
    return 1 if result.breaches else 0


def evaluate(args: argparse.Namespace) -> int:
    """Score the config's model, saved weights or a checkpoint on each [[eval.env]], and print the metrics as JSON."""
    redirect_terminal(to_stderr=True)
    with large_imports():
        from tandem.evaluate import evaluate
    metrics = asyncio.run(evaluate(args.config, args.weights, args.output))
    print(json.dumps({name: value if value == value else None for name, value in metrics.items()}, indent=2))
    has_gaps = any(value != value or (value and name.endswith("/incomplete")) for name, value in metrics.items())
    return 1 if has_gaps else 0


def export(args: argparse.Namespace) -> None:
    """Write the model in a checkpoint as a folder for transformers, diffusers, peft or vLLM."""
    with large_imports():
        from tandem.export import export
    export(args.checkpoint, args.folder, args.dtype, merge=not args.no_merge, ema=not args.no_ema)
    print(printable(f"The model is in {args.folder}"))


def fetch(args: argparse.Namespace) -> None:
    """Get a run from its ckpt.mirror: the newest checkpoint, the kept models, and the history."""
    from orchestrator.checkpoint.mirror import fetch
    from orchestrator.checkpoint.store import Store

    run = RunFolder(args.run_dir.resolve())
    if run.root.exists() and not (is_empty(run.root) or (run.mirror_ids.exists() and not steps_in(run.checkpoints))):
        raise InputError(f"{args.run_dir} is not empty. Name a new folder.")
    fetch(Store(args.url), run)
    if not steps_in(run.checkpoints):
        raise InputError(f"{args.url} holds no run")
    print(printable(f"The run is in {args.run_dir}"))


def check(args: argparse.Namespace) -> int:
    """Show the first prompts as the model will see them, and try the rewards. Loads no weights. Exits 1 on a fault."""
    with large_imports():
        from tandem.check import check_for
    result = check_for(args.config)(args.config, args.reply, max(1, args.rows), print)
    asyncio.run(result.run())
    return 1 if result.faults else 0


def plan(args: argparse.Namespace) -> None:
    """Estimate the memory of trainer and servers, and predict step time, staleness and waste for several set-ups."""
    with large_imports():
        from tandem.plan.memory import MemoryPlan
        from tandem.plan.sweep import sweep
        from tandem.plan.sync import SyncPlan

    config = args.config
    has_workload = config.plan.first_changed("run", "median_length", "rollout_speed", "server_speed", "step_seconds")
    export_seconds = 0.0
    try:
        if config.diffusion:
            from tandem.plan.diffusion_memory import DiffusionMemoryPlan  # diffusers takes seconds to import

            lines = list(DiffusionMemoryPlan(config).lines())
        else:
            lines = list((memory := MemoryPlan(config)).lines())
        if not config.diffusion and config.uses_servers:
            sync = SyncPlan.of(memory)
            lines, export_seconds = [*lines, *sync.lines()], sync.seconds
        print(printable("\n".join(lines)))
    except InputError as error:
        if not has_workload:
            raise
        print(printable(f"There is no estimate of memory: {error}"))
    print()
    no_workload = "To predict speed too, set plan.run to an earlier run's folder."
    for line in sweep(config, export_seconds) if has_workload else [no_workload]:
        print(printable(line), flush=True)


def report(args: argparse.Namespace) -> None:
    """Write one HTML file with the plots and rollouts of one or more runs, or with a sweep's ranking."""
    from orchestrator.monitor.report import write_report
    from tandem.sweep import report_sweep

    path = args.output or (RunFolder(args.run_dir[0]).report if len(args.run_dir) == 1 else Path("report.html"))
    if path.is_dir():
        raise InputError(f"--output: {path} is a folder. Name a file.")
    filters = _filters(args)
    if len(args.run_dir) == 1 and RunFolder(args.run_dir[0]).is_sweep:
        if filters:
            raise InputError(f"{filters.flags}: a sweep's report holds no rollouts. Name some of its runs.")
        report_sweep(args.run_dir[0].resolve(), path)
    else:
        write_report(args.run_dir, path, filters)
    print(printable(f"The report is {path}"))


def rollouts(args: argparse.Namespace) -> None:
    """Show groups with their rollouts: those of the last step, or with a filter those of any step, newest first."""
    from tandem.rollouts import count_rollouts, show_rollouts

    if args.count:
        return count_rollouts(args.run_dir, _filters(args), of_evaluation=args.eval)
    show_rollouts(args.run_dir, _filters(args), max(0, args.limit), args.images, of_evaluation=args.eval)


def _add_filters(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("filters", "A rollout must pass all that are given.").add_argument
    add("--search", metavar="REGEX", help="as in Python's re; begin it with (?i) to ignore case")
    add("--search-in", choices=["prompt", "completion", "reason"], help="where to search (default: all three)")
    add("--step", type=int, help="only this step")
    add("--min-step", type=int, help="this step or a later one")
    add("--max-step", type=int, help="this step or an earlier one")
    add("--env", help="an environment's name")
    add("--problem", type=int, help="a problem's number in its environment")
    add("--group", type=int, help="a group's number")
    add("--role", help="a role's name")
    outcomes = ["trained", "filtered", "failed", "expired", "scored"]
    add("--outcome", choices=outcomes, help="what became of it; failed includes those trained with the lowest reward")
    add("--min-reward", type=float, help="this reward or more")
    add("--max-reward", type=float, help="this reward or less")


def _filters(args: argparse.Namespace) -> "Filters":
    from orchestrator.monitor.rollout_search import Filters

    return Filters(**{field.name: getattr(args, field.name) for field in fields(Filters)})


def servers(args: argparse.Namespace) -> None:
    """List a live run's servers, or have some join or leave. It returns when they have."""
    from tandem.servers import change_servers

    for url, state in change_servers(args.run_dir, args.add, args.remove, args.timeout).items():
        print(printable(f"{url}  {state}"))


def status(args: argparse.Namespace) -> None:
    """Say whether a run or sweep is starting, running, finished, stopped, failed or dead, and how far it has come."""
    if RunFolder(args.run_dir).is_sweep:
        from tandem.sweep.live import sweep_status

        of_sweep = sweep_status(args.run_dir)
        print(of_sweep.as_json() if args.json else of_sweep.as_text())
        return
    from tandem.status import snapshots

    snapshot = next(snapshots(args.run_dir))
    print(snapshot.as_json() if args.json else snapshot.as_text())


def watch(args: argparse.Namespace) -> int:
    """Show a run's live view until it ends. Ctrl-C leaves the run alone. Exits 1 unless it finished or was stopped."""
    from rich.console import Console

    from tandem.status import watch

    return 0 if watch(args.run_dir, Console()) in ("finished", "stopped") else 1


def stop(args: argparse.Namespace) -> None:
    """Stop a live run or sweep with a checkpoint, and wait for that. Exits 1 if a last step was not saved."""
    from tandem.steer import stop

    def say(text: str) -> None:
        print(printable(text), flush=True)

    if RunFolder(args.run_dir).is_sweep:
        from tandem.sweep.live import stop_sweep

        return stop_sweep(args.run_dir, args.timeout, say)
    stop(args.run_dir, args.timeout, say)


def set_keys(args: argparse.Namespace) -> None:
    """Change a live run's learning rate, end, intervals or mix of environments, from its next step on."""
    from tandem.steer import set_keys

    set_keys(args.run_dir, args.flags, args.timeout, lambda text: print(printable(text), flush=True))


def sweep(args: argparse.Namespace) -> int:
    """Train once for each point of a grid, and rank the settings. The same command goes on where it was stopped."""
    from tandem.sweep import Options, sweep

    return 0 if sweep(args.flags, Options(args.over, args.parallel, args.metric, args.minimize, args.dry_run)) else 1


def init(args: argparse.Namespace) -> None:
    """Write a working config, data and reward to start from."""
    from tandem.starter import write_starter

    names = write_starter(args.folder)
    config = shlex.quote(str(args.folder / "config.toml"))
    print(printable(f"Wrote {', '.join(names)}. To train, run this with the same `uv run` or `uvx`, if any:"))
    print(printable(f"  rl @ {config}"))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tandem", description="Tools around a run. To train, use `rl`.")
    parser.add_argument("--version", action="version", version=version_line(), help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, function: object, *, takes_config: bool = False) -> argparse.ArgumentParser:
        epilog = "It takes a config as `rl` does: @ config.toml [--dotted.key VALUE ...]" if takes_config else None
        summary = function.__doc__
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        command.set_defaults(function=function, takes_config=takes_config)
        return command

    add("init", init).add_argument("folder", type=Path, help="a folder for the files")
    command = add("check", check, takes_config=True)
    command.add_argument("--reply", help="a reply of your own to score, beside the reference answer and an empty one")
    command.add_argument("--rows", type=int, default=3, help="how many rows of each environment to show (default: 3)")
    command = add("report", report)
    command.add_argument("run_dir", type=Path, nargs="+", help="one run folder, or several to compare")
    command.add_argument("-o", "--output", type=Path, help="by default report.html, in the run folder if there is one")
    _add_filters(command)
    command = add("rollouts", rollouts)
    command.add_argument("run_dir", type=Path, help=RUN_HELP)
    _add_filters(command)
    command.add_argument("--eval", action="store_true", help="show an evaluation's rollouts, each with its answer")
    command.add_argument("--limit", type=int, default=20, help="the most groups to show, or 0 for all (default: 20)")
    either = command.add_mutually_exclusive_group()
    either.add_argument("--count", action="store_true", help="only count the matches, in every step")
    either.add_argument("--images", type=Path, metavar="DIR", help="write the shown rollouts' images to this folder")
    add("audit", audit).add_argument("run_dir", type=Path, help=RUN_HELP)
    command = add("eval", evaluate, takes_config=True)
    command.add_argument("--weights", type=Path, help="such as RUN/weights/step_20 or RUN/checkpoints/step_10")
    command.add_argument("--output", type=Path, metavar="DIR", help="for the completions (default: in OUTPUT_DIR-eval)")
    command = add("export", export)
    command.add_argument("checkpoint", type=Path, help="such as RUN/checkpoints/step_10")
    command.add_argument("folder", type=Path, help="a new folder for the model")
    command.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="of the weights (default: float32)"
    )
    command.add_argument("--no-merge", action="store_true", help="for LoRA, write only the adapter, and no merged/")
    command.add_argument("--no-ema", action="store_true", help="write the trained weights, not their moving average")
    command = add("fetch", fetch)
    command.add_argument("url", help="such as s3://bucket/run")
    command.add_argument("run_dir", type=Path, help="a new folder for the run")
    command = add("servers", servers)
    command.add_argument("run_dir", type=Path, help=RUN_HELP)
    for flag, text in (("--add", "servers that are to join"), ("--remove", "servers that are to leave")):
        command.add_argument(flag, nargs="+", action="extend", default=[], metavar="URL", help=text)
    command.add_argument("--timeout", type=float, default=1200, help="seconds to wait for that (default: 1200)")
    command = add("status", status)
    command.add_argument("run_dir", type=Path, help=RUN_HELP)
    command.add_argument("--json", action="store_true", help="print one JSON object")
    add("watch", watch).add_argument("run_dir", type=Path, help=RUN_HELP)
    for name, function in (("stop", stop), ("set", set_keys)):
        command = add(name, function)
        command.add_argument("run_dir", type=Path, help=RUN_HELP)
        command.add_argument("--timeout", type=float, default=1200, help="seconds to wait for the run (default: 1200)")
    command.epilog = f"After run_dir, give flags as to `rl`: --KEY VALUE. The keys are {', '.join(LIVE_KEYS)}."
    add("plan", plan, takes_config=True)
    command = add("sweep", sweep, takes_config=True)
    command.add_argument("--over", action="append", required=True, metavar="KEY=A,B", help="a key and its values")
    command.add_argument("--parallel", type=int, metavar="N", help="runs at once (default: as many as fit)")
    command.add_argument("--metric", help="to rank by (default: the first evaluation's score, or else training's)")
    command.add_argument("--minimize", action="store_true", help="lower is better, as it always is for a loss or a KL")
    command.add_argument("--dry-run", action="store_true", help="check every config and list the runs")
    return parser


def dispatch() -> int:
    parser = make_parser()
    args, rest = parser.parse_known_args(sys.argv[1:])
    args.flags = rest
    if rest and not (args.takes_config or args.function is set_keys):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if args.function not in (plan, export, sweep):  # these build the model
        without_torch()
    if args.takes_config and args.function is not sweep:  # whose base config may be whole only with a point's values
        args.config = read_config(f"tandem {args.command}", "", rest)
    return int(args.function(args) or 0)


def main() -> None:
    run_program(dispatch)


if __name__ == "__main__":
    main()
