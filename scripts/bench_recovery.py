"""The seconds from a SIGKILL to the next step, for a server, for the trainer and for a whole restart.

usage: uv run scripts/bench_recovery.py [--repeats 3] [@ config.toml and any flag of rl]

With no config, it trains a tiny model of the tests'. The run is on-policy, so no buffered batch can stand in for the
server. It saves at every step, and each kill comes right after a checkpoint.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parent.parent))

from tests.support.models import make_model
from tests.support.processes import Command
from tests.support.project import Project
from tests.support.threads import wait_until

FLAGS = "--max-steps 100000 --buffer.max-staleness 0 --ckpt.interval 1 --ckpt.keep 1 --ckpt.max-restarts 99"
CASES = {  # each with the line that shows the recovery
    "no kill": (None, ""),
    "a server": ("inference", "Recovered"),
    "the trainer": ("trainer", "Recovered"),
    "the orchestrator, so a whole restart": ("orchestrator", "Resuming from"),
}


def seconds_to_a_step(rl, module, cue):
    saves = rl.output.count("Saved")
    wait_until(lambda: rl.output.count("Saved") > saves + 1, 600)
    seen, start = len(rl.output), time.monotonic()
    if module:
        rl.family(module)[0].kill()
    wait_until(lambda: cue in (new := rl.output[seen:]) and " reward " in new[new.index(cue) :], 600)
    return time.monotonic() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--repeats", type=int, default=3)
    args, config = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config = [str(Path(each).resolve()) if each.endswith(".toml") else each for each in config]
        config = config or Project(folder, make_model(folder / "model")).args()
        rl = Command("rl", [*config, *FLAGS.split(), "--eval.env=[]", f"--output-dir={folder}/run"], folder)
        try:
            times = [[seconds_to_a_step(rl, *case) for case in CASES.values()] for _ in range(args.repeats)]
        finally:
            rl.kill_all()
    for name, seconds in zip(CASES, zip(*times, strict=True), strict=True):
        print(f"{name}: {median(seconds):.1f} s, from {min(seconds):.1f} to {max(seconds):.1f}")
