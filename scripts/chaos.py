"""SIGKILL a random process of a run at a random moment, resume, and repeat. Then finish the run and audit it.

usage: uv run scripts/chaos.py [--kills 50] [--seed 0]

The run trains the tests' tiny model. Each resume draws its number of ranks, its order and its staleness bound anew.
"""

import argparse
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parent.parent))

from tandem.audit import audit
from tests.support.models import make_model
from tests.support.processes import Command
from tests.support.project import Project

RESUME = "--ckpt.resume-step latest --ckpt.interval 3 --ckpt.keep 2 --eval.interval 5"


def kill_one(project, rng):
    """Returns the name of the process that it killed."""
    flags = (
        f"{RESUME} --max-steps 1000000 --trainer.ranks {rng.choice([1, 1, 1, 2])} "
        f"--buffer.order {rng.choice(['oldest', 'freshest'])} --buffer.max-staleness {rng.randint(0, 3)}"
    )
    rl = Command("rl", project.args(flags), project.folder)
    try:
        # One kill in five comes during start-up or the resume; the others among steps, syncs and saves.
        cue, longest = rng.choices([("", 6), ("Waiting for http", 1), (" reward ", 2)], [1, 1, 8])[0]
        rl.wait_for(cue)
        time.sleep(rng.uniform(0.5 if not cue else 0, longest))
        if rl.process.poll() is not None:
            raise SystemExit(f"the run ended by itself:\n{rl.output}")
        name = None
        while not name:
            with suppress(psutil.NoSuchProcess, IndexError):  # a process that is ending has no command line
                victim = rng.choice(rl.family())
                called = "rl" if victim.pid == rl.process.pid else victim.cmdline()[-1]
                victim.kill()
                name = called
        if name.endswith("workers.worker"):  # the run survives that, or refuses to start
            time.sleep(1)
            rl.process.kill()
        if rl.wait(30) == 0:
            raise SystemExit(f"the run reported success after {name} was killed:\n{rl.output}")
        rl.assert_all_gone()
        return name
    finally:
        rl.kill_all()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    folder, rng = Path(tempfile.mkdtemp(prefix="tandem-chaos-")), random.Random(args.seed)
    project = Project(folder, make_model(folder / "model"))
    print(f"The run is in {project.run.root}")
    for number in range(1, args.kills + 1):
        name = kill_one(project, rng)
        print(f"kill {number}: {name}; checkpoints {project.checkpoints()}", flush=True)
        if project.run.identity.exists() and (result := audit(project.run.root)).breaches:
            raise SystemExit(str(result))
    last_step = max(project.checkpoints(), default=0) + 5
    Command("rl", project.args(f"{RESUME} --max-steps {last_step}"), folder).succeeds().assert_all_gone()
    result = audit(project.run.root)
    print(result, "No process was left behind.", sep="\n")
    sys.exit(bool(result.breaches))
