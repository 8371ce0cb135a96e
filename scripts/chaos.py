"""SIGKILL servers, ranks, reward workers, the orchestrator and `rl` at random moments of a run. Then audit it.

usage: uv run scripts/chaos.py [--kills 100] [--seed 0] [--model text|diffusion] [--deterministic] [any flag of rl]

The run trains a tiny model of the tests', and heals itself where it can. Whenever `rl` is gone, it is started again
with its ranks, order and staleness bound drawn anew. With --deterministic those stay the same, and the end is
compared with a run that nobody killed.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parent.parent))

from tandem.audit import audit
from tests.support.models import make_model
from tests.support.processes import Command
from tests.support.project import ImageProject, Project
from tests.support.threads import wait_until

RESUME = "--ckpt.resume-step latest --ckpt.interval 3 --ckpt.keep 2 --ckpt.max-restarts 1000 --eval.interval 5"
STEPS_FOR_A_KILL = 2  # in a deterministic run, whose end must be known from the start
VICTIMS = {"inference": 3, "trainer": 3, "orchestrator": 2, "orchestrator.workers.worker": 1, "rl": 1}


def make_project(folder, model):
    if model == "text":
        return Project(folder, make_model(folder / "model"))
    from tests.support.pipelines import make_pipeline

    (folder / "model").mkdir()
    return ImageProject(folder, make_pipeline(folder / "model", "sd"), guidance=2.0)


class Chaos:
    def __init__(self, project, flags, rng, *, is_deterministic):
        self.project, self.flags, self.rng, self.is_deterministic = project, flags, rng, is_deterministic
        self.rl = None

    def start(self, flags=""):
        rng = self.rng
        drawn = (
            f"--max-steps 1000000 --trainer.ranks {rng.choice([1, 1, 2])} "
            f"--buffer.order {rng.choice(['oldest', 'freshest'])} --buffer.max-staleness {rng.randint(0, 3)}"
        )
        flags = f"{RESUME} {'' if self.is_deterministic else drawn} {self.flags} {flags}"
        self.rl = Command("rl", self.project.args(flags), self.project.folder)

    def kill_one(self):
        """Returns the name of its victim. One kill in five comes during a start or a recovery, and the rest after."""
        rl, rng, steps_before = self.rl, self.rng, self.rl.output.count(" reward ")
        if rng.random() < 0.2:
            time.sleep(rng.uniform(0, 5))
        else:
            wanted = steps_before + rng.randint(1, 3)
            wait_until(lambda: rl.output.count(" reward ") >= wanted or rl.process.poll() is not None, 180)
            time.sleep(rng.uniform(0, 0.1))
        while rl.process.poll() is None:
            [name] = rng.choices(list(VICTIMS), list(VICTIMS.values()))
            with suppress(psutil.NoSuchProcess, IndexError):
                (rl.process if name == "rl" else rng.choice(rl.family(name))).kill()
                break
        else:
            raise SystemExit(f"the run ended by itself:\n{rl.output[-5000:]}")
        if name == "rl":
            rl.wait()
            rl.assert_all_gone()
            self.check()
            self.start()
        return name

    def finish(self):
        if not self.is_deterministic:
            self.rl.kill_all()
            self.rl.assert_all_gone()
            self.start(f"--max-steps {max(self.project.checkpoints(), default=0) + 5}")
        if self.rl.wait(3600):
            raise SystemExit(f"the run failed:\n{self.rl.output[-5000:]}")
        self.rl.assert_all_gone()
        print(self.check(), "No process was left behind.", sep="\n")

    def check(self):
        result = audit(self.project.run.root) if self.project.run.identity.exists() else None
        if result and result.breaches:
            raise SystemExit(str(result))
        return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", choices=["text", "diffusion"], default="text")
    parser.add_argument("--deterministic", action="store_true")
    args, rest = parser.parse_known_args()
    folder = Path(tempfile.mkdtemp(prefix="tandem-chaos-"))
    project = make_project(folder, args.model)
    rest += ["--deterministic", f"--max-steps {STEPS_FOR_A_KILL * args.kills + 20}"] * args.deterministic
    chaos = Chaos(project, " ".join(rest), random.Random(args.seed), is_deterministic=args.deterministic)
    print(f"The run is in {project.run.root}")
    try:
        chaos.start()
        victims = Counter()
        for number in range(1, args.kills + 1):
            victims[name := chaos.kill_one()] += 1
            print(f"kill {number}: {name}; checkpoints {project.checkpoints()}", flush=True)
        chaos.finish()
        print(f"Killed: {dict(victims)}")
        if args.deterministic:
            killed = project.outcome()
            project.run.root.rename(folder / "killed")
            chaos.start()
            chaos.finish()
            if project.outcome() != killed:
                raise SystemExit("The weights, rollouts or evaluations differ from those of the unbroken run.")
            print("Weights, rollouts and evaluations equal those of the unbroken run, bit for bit.")
    finally:
        chaos.rl.kill_all()
    shutil.rmtree(folder)
