"""The trainer and the embedded server by themselves, on the quickstart's model and data.

usage: uv run scripts/bench_parts.py [--vllm PATH] [any flag of rl]

It reports the server's tokens a second with 64 rollouts in flight, beside vLLM's if one is named; the trainer's share
of this machine's matrix-multiply rate; and how time and memory grow with ten times the batch.
"""

import argparse
import asyncio
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from orchestrator.clients import connect_servers
from orchestrator.envs.environment import open_environments
from orchestrator.rollouts.generation import Sampling, seed_for
from orchestrator.servers.weights import WeightsId
from orchestrator.training.weight_files import SavedWeights
from orchestrator.training.weight_sync import WeightSync
from orchestrator.workers.pool import WorkerPools
from shared.config.cli import parse
from shared.runtime.cores import keep_freed_memory
from shared.runtime.teardown import Teardown

CONFIG = Path(__file__).parent.parent / "configs" / "quickstart.toml"


async def generate(name, config, batches):
    """Returns the samples of each batch, which is a range of problems that are all in flight at once."""
    found = []
    async with Teardown() as teardown:
        envs, _ = await open_environments(config, config.env, WorkerPools(config.output_dir / "log", teardown))
        fleet = await connect_servers(config, teardown)
        await WeightSync(fleet, SavedWeights()).sync(WeightsId("bench", 1, 0))
        for index, problems in enumerate([range(100, 101), *batches]):  # the first warms up
            start = time.perf_counter()
            groups = (
                envs["addition"].generate(each, fleet.servers[0], Sampling(8, 1.0, 16, seed_for(each)))
                for each in problems
            )
            rollouts = [episode.to_rollout() for group in await asyncio.gather(*groups) for episode in group]
            seconds, tokens = time.perf_counter() - start, sum(each.size for each in rollouts)
            if index:
                print(
                    f"{name}, {len(rollouts)} rollouts: {seconds:.1f} s, {tokens / seconds:.0f} tokens a second",
                    flush=True,
                )
                found.append([sample for each in rollouts for sample in each.payload.to_samples(np.ones(each.size))])
    return found


def train(config, batches):
    keep_freed_memory()
    import torch
    from bench_gpu import flops_of

    from trainer.learner import Learner
    from trainer.products import fastest_on_this_cpu
    from trainer.world import join_world

    square, learner = torch.randn(2048, 2048), Learner(config, join_world())
    for index, samples in enumerate([batches[0][:2], *batches]):  # the first warms up
        start = time.perf_counter()
        for _ in range(5):
            fastest_on_this_cpu().multiply(square, square)
        rate, start = 5 * 2 * 2048**3 / (time.perf_counter() - start), time.perf_counter()
        learner.forward_backward(samples, 1.0)
        tokens = learner.optim_step(0.0)["tokens/computed"]
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        if index:
            share = flops_of(samples, learner) / seconds / rate
            print(f"trainer, {len(samples)} rollouts: {tokens:.0f} tokens computed in {seconds:.1f} s,", end=" ")
            print(f"{share:.0%} of {rate / 1e9:.0f} GFLOP/s, peak {peak:.1f} GB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--vllm", help="the vllm program of a CPU build")
    args, more = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        flags = [f"@{CONFIG}", f"--output-dir={scratch}", "--eval.env=[]", *more]
        batches = asyncio.run(generate("embedded", parse(flags, {}), [range(8), range(8, 88)]))
        if args.vllm:
            asyncio.run(generate("vLLM", parse([*flags, f"--inference.vllm-command={args.vllm}"], {}), [range(8)]))
        train(parse(flags, {}), batches)
