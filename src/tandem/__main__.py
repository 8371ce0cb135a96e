"""The `tandem` command: tools that work on a run folder."""

import argparse
from pathlib import Path

from shared.logs import printable
from shared.processes import run_program


def dispatch() -> int:
    parser = argparse.ArgumentParser(prog="tandem", description="Tools around a run. To train, use `rl`.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "check that no problem was lost or repeated and that the staleness bound held; exits 1 on a breach"
    commands.add_parser("audit", help=summary, description=summary).add_argument("run_dir", type=Path)
    args = parser.parse_args()

    from tandem.audit import audit

    result = audit(args.run_dir)
    print(printable(str(result)))
    return 1 if result.breaches else 0


def main() -> None:
    run_program(dispatch)


if __name__ == "__main__":
    main()
