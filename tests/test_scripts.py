"""Every benchmark, at a tiny size and with a tiny model. What they measure is not checked."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.models import make_model
from tests.support.processes import Command

SCRIPTS = Path(__file__).parent.parent / "scripts"
TINY_MODEL = "--model.name={model}"
RUNS = {  # arguments, and what the output has how often
    "bench_agents.py": ("trainer --episodes 1 --model {model}", "times fewer tokens", 1),
    "bench_agents.py gateway": ("--episodes 10 --model {model}", "tokens of history", 4),
    "bench_checkpoint.py": ("--sizes 1000 --repeats 1", "1,000 problems: loop held", 1),
    "bench_code.py": ("--replies 2 --sandboxes 2 --long-run 10", "times the cost", 2),
    "bench_denoiser.py": ("--layers 2 --diffusion.height=32 --diffusion.width=32", "off by", 2),
    "bench_diffusion.py": ("speed --steps 1 --model {pipeline}", "times as fast", 4),
    "bench_diffusion.py methods": ("--steps 1 --model {pipeline}", "Of the rollouts", 7),
    "bench_dpo.py": (f"--steps 3 --epochs 2 --reply-words 2 {TINY_MODEL}", "times as fast", 4),
    "bench_failures.py": ("--seeds 1 --faults raises", "in the last 3", 1),
    "bench_gpu.py": ("--shape tiny", "times as fast", 2),
    "bench_latents.py": ("--groups 2 --group-size 2 --size 64", "times the batch", 2),
    "bench_memory.py": ("shards --shape tiny --models {model}", "exporting at", 2),
    "bench_memory.py estimate": ("--models {model}", "off by", 1),
    "bench_memory.py context": ("--shape tiny --models {model}", "activations of", 3),
    "bench_orchestrator.py": ("--steps 3 --model {model}", "tokens a CPU-second", 1),
    "bench_orchestrator_limit.py": ("--steps 3 --model {model}", "tokens a CPU-second", 1),
    "bench_parts.py": (TINY_MODEL, "trainer, 640 rollouts", 1),
    "bench_planner.py": (f"--steps 3 {TINY_MODEL} --trainer.simulate.step-seconds=0.2", "calibrated at bound", 2),
    "bench_quickstart.py": (f"--seeds 0 --max-steps=1 {TINY_MODEL}", "accuracy at step 1", 2),
    "bench_recovery.py": ("--repeats 1", " s, from ", 4),
    "bench_replay.py": ("--model {mixture} --tokens 4", "the gap's mean", 2),
    "bench_rows.py": ("--rows 100 --model {model}", "100 rows", 3),
    "bench_schedule.py": ("--steps 1 --caps 2 --large-steps 1", "for each planned hour", 1),
    "bench_screening.py": (f"--seeds 0 --max-steps=1 {TINY_MODEL}", "short of the target", 4),
    "bench_search.py": ("--steps 3", "tandem rollouts, ", 5),
    "bench_sft.py": (f"--steps 3 --shapes system {TINY_MODEL} --model.seq-len=1024", "times as fast", 2),
    "bench_sync.py": ("--sizes 0.5 --syncs 1 --model {model}", "A sync: ", 2),
    "bench_trl.py": (
        f"speed --shapes quickstart --tuned-steps 0 --trl-steps 1 --steps 1 {TINY_MODEL}",
        "times Tandem",
        2,
    ),
    "bench_trl.py accuracy": (f"--seeds 0 --steps 2 --target 0 {TINY_MODEL}", "an accuracy of 0.0 takes", 2),
    "chaos.py": ("--kills 3 --deterministic", "bit for bit", 1),
    "simulate_screening.py": ("--seeds 1", "of the rollouts", 16),
    "simulate_faults.py": ("--replay 1", "It passes", 1),
}


def test_every_benchmark_is_listed():
    assert {path.name for path in SCRIPTS.glob("bench_*.py")} <= set(RUNS)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("script", RUNS)
def test_it_runs_to_its_end(tmp_path, model_of, pipeline_of, script):
    if script.startswith(("bench_dpo.py", "bench_sft.py", "bench_trl.py")) and not importlib.util.find_spec("trl"):
        pytest.skip("needs `uv sync --group bench`")
    if script == "bench_code.py" and not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap")
    arguments, text, count = RUNS[script]
    model = make_model(tmp_path / "model", max_position_embeddings=2048)
    arguments = [
        *f"{SCRIPTS}/{script}".rsplit(maxsplit=script.count(" ")),
        *arguments.format(model=model, mixture=model_of("moe"), pipeline=pipeline_of("ddpm")).split(),
    ]
    command = Command(Path(sys.executable).name, arguments, tmp_path, {"TMPDIR": str(tmp_path)})
    try:
        assert command.wait(390) == 0 and command.output.count(text) == count, command.output
    finally:
        command.kill_all()
