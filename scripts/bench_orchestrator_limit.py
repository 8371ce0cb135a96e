"""The most that the orchestrator's libraries allow: the load of `bench_orchestrator.py`, through a bare loop.

usage: uv run scripts/bench_orchestrator_limit.py [--steps 1000] [--rate 600000] [--model NAME] [--no-control]

For a group it tokenizes the prompt, sends the request, turns the reply into arrays, calls the reward once and sends the
samples to the trainer. For a step it writes a Parquet file. It has no buffer, routing, metrics, checkpoints or checks
on weights, and handles no failure.

It makes the control requests that a sync and the claim on a server need, unless --no-control leaves them out.
"""

import asyncio
import itertools
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
from bench_orchestrator import GROUP_SIZE, GROUPS_PER_STEP, IN_FLIGHT, LENGTH, parser_for, run_once

from shared.rpc import wire
from shared.rpc.samples import Sample
from shared.runtime.cores import keep_freed_memory
from shared.runtime.processes import collect_rarely, large_imports
from shared.runtime.teardown import Teardown

READ_LABEL = ("GET", "/weight_info")
SYNC = [
    READ_LABEL,
    ("POST", "/pause"),
    ("POST", "/collective_rpc", {"method": "reload_weights"}),
    READ_LABEL,
    ("POST", "/update_weight_version", {"new_version": "1"}),
    ("POST", "/resume"),
]


async def measure(config, others, *, has_control):
    with large_imports():
        from orchestrator.data.tokenizer import Tokenizer
        from orchestrator.monitor.rollout_log import write_rows
        from orchestrator.rollouts.generation import Sampling
        from orchestrator.rollouts.records import ROLLOUT_FIELDS
        from orchestrator.servers.completions import read_reply, request_body
        from orchestrator.servers.http import HttpClient
        from orchestrator.training.connection import TrainerConnection
        from orchestrator.workers.host import EACH
        from orchestrator.workers.pool import WorkerPools
    collect_rarely()
    keep_freed_memory()
    [env], folder, tokenizer = config.env, config.output_dir, Tokenizer(config.model)
    problems = itertools.cycle(map(json.loads, Path(env.data).read_text().splitlines()))
    sampling, ready = Sampling(GROUP_SIZE, 1, LENGTH, 0), asyncio.Queue()

    async def generate(server):
        while True:
            messages = [{"role": "user", "content": next(problems)["prompt"]}]
            prompt = tokenizer.own.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            [ids] = tokenizer.encode([prompt])
            replies = read_reply(await server.complete(request_body("", ids, sampling, "")), ids, sampling, "")
            if has_control:
                await server.request(*READ_LABEL)
            scores = await reward({"calls": [{"completion": each.text} for each in replies]}, EACH)
            ready.put_nowait(list(map(partial(row_of, prompt, np.array(ids, np.int32)), replies, scores.value)))

    async def sync(server):
        for request in SYNC:
            await server.request(*request)

    async with Teardown() as teardown:
        reward = await WorkerPools(folder / "rewards.log", teardown).load(env.reward[0].function, "function", env)
        await (trainer := TrainerConnection(config, teardown)).connect()
        servers = list(map(HttpClient, config.inference.urls))
        for server in servers:
            teardown.push("closing a client", server.close)
        start, tokens = time.process_time(), 0
        async with asyncio.TaskGroup() as tasks:
            places = itertools.islice(itertools.cycle(servers), IN_FLIGHT // GROUP_SIZE)
            generating = [tasks.create_task(generate(server)) for server in places]
            for step in range(config.max_steps):
                rows = [row for _ in range(GROUPS_PER_STEP) for row in await ready.get()]
                await trainer.request(wire.ForwardBackward(list(map(sample_of, rows)), 1.0))
                await trainer.optim_step(0.0)
                await asyncio.gather(*map(sync, servers if has_control else []))
                write_rows(folder / f"{step}.parquet", rows, ROLLOUT_FIELDS)
                tokens += sum(row["length"] for row in rows)
            print(f"tokens a CPU-second: {tokens / (time.process_time() - start):,.0f}")
            for task in generating:
                task.cancel()


def row_of(prompt, prompt_ids, reply, score):
    token_ids = np.concatenate([prompt_ids, reply.ids])
    positions = np.arange(len(prompt_ids), len(token_ids), dtype=np.int32)
    sequences = [{"token_ids": token_ids, "positions": positions, "logprobs": reply.logprobs}]
    summary = {"prompt": prompt, "completion": reply.text, "reward": score["value"], "length": reply.size}
    return summary | {"sequences": sequences}


def sample_of(row):
    return Sample.of(*row["sequences"][0].values(), row["reward"])


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--no-control", action="store_true")
    args = parser.parse_args()
    run_once(args, partial(measure, has_control=not args.no_control))
