"""Completion tokens per CPU-second of the orchestrator, through HTTP, reward, buffer, ZeroMQ and the rollout log.

usage: uv run scripts/bench_orchestrator.py [--steps 1000] [--rate 600000] [--model NAME] [--against COMMIT]

A second process plays 16 servers and the trainer, with no model. A reply has the request's `n` and `max_tokens`, which
is 8 x 1,024 for a group, in vLLM's layout. It comes after a delay that keeps 4,096 rollouts in flight at `rate`
tokens a second.

With --against, that commit of Tandem runs afterwards, with the same libraries, stand-ins and load.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import re
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from functools import cache
from pathlib import Path

import numpy as np
import psutil
from aiohttp import web
from bench_quickstart import ROOT, source_of

from shared.config.sources import load_config
from shared.rpc import wire
from shared.runtime.cores import keep_freed_memory
from shared.runtime.logs import log, log_to_terminal
from shared.runtime.processes import collect_rarely, large_imports, without_torch
from trainer.endpoint import Endpoint

NUM_SERVERS, IN_FLIGHT, LENGTH, GROUP_SIZE, GROUPS_PER_STEP = 16, 4096, 1024, 8, 32
NUM_REPLIES = 32  # that differ, for each size of request


@cache
def reply_of(size, length, seed):
    rng = np.random.default_rng(seed)

    def choice(index):
        ids = rng.integers(49152, size=length).tolist()
        logprobs, words = (-rng.exponential(size=length).astype(np.float32)).tolist(), [f" {id % 997}" for id in ids]
        tops = [{word: logprob} for word, logprob in zip(words, logprobs, strict=True)]
        scores = {"text_offset": ids, "token_logprobs": logprobs, "tokens": words, "top_logprobs": tops}
        fields = {"index": index, "text": "".join(words), "logprobs": scores, "finish_reason": "stop"}
        return fields | {"token_ids": ids, "prompt_token_ids": ids[:200]}

    return json.dumps({"choices": [choice(index) for index in range(size)]}).encode()


def play_trainer(config):
    version = 0
    with Endpoint(config) as endpoint:
        while True:
            request, _ = endpoint.receive()
            version += isinstance(request.verb, wire.OptimStep)
            if isinstance(request.verb, wire.ExportWeights | wire.SaveState):
                Path(request.verb.path).mkdir(parents=True)
            metrics = {"vocab_size": 49152, "logprob_gap/mean": 0.0, "is_float32": 1.0, "time/trainer": 0.0}
            reply = wire.Reply(request.id, version, metrics)
            if type(request.verb).__name__ == "Score":  # by name, since not every commit has that verb
                reply.scores = [each.logprobs.tobytes() for each in request.verb.samples]
            endpoint.send(reply)
            if isinstance(request.verb, wire.Close):
                return


async def play_servers(model, listeners, delay):
    rng, labels = random.Random(0), {}
    for seed in range(NUM_REPLIES):
        reply_of(GROUP_SIZE, LENGTH, seed)

    async def answer(request):
        body = await request.json() if request.can_read_body else {}
        if request.path == "/v1/completions":
            await asyncio.sleep(0 if body["user"] == "check" else delay * rng.uniform(0.75, 1.25))
            return web.Response(body=reply_of(body["n"], body["max_tokens"], rng.randrange(NUM_REPLIES)))
        labels[request.host] = body.get("new_version", labels.get(request.host, "default"))
        return web.json_response({"data": [{"id": model}], "weight_version": labels[request.host]})

    app = web.Application()
    app.router.add_route("*", "/{route:.*}", answer)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    for listener in listeners:
        await web.SockSite(runner, listener, backlog=4096).start()
    await asyncio.Future()


def play_the_rest(config, listeners, delay):
    threading.Thread(target=play_trainer, args=[config], daemon=True).start()
    asyncio.run(play_servers(config.model.name, listeners, delay))


async def measure(config, others):
    with large_imports():  # as the `orchestrator` command does
        from orchestrator.checkpoint.history import claim
        from orchestrator.monitor.metrics_file import read_metrics
        from orchestrator.run import orchestrate
        from shared.runtime.teardown import Teardown
    collect_rarely()
    keep_freed_memory()
    me, lags, marks = psutil.Process(), [], []

    async def watch(run):
        """From the first request on: how late a timer fires, and each second the CPU time and memory."""
        while not run.config.exists():
            await asyncio.sleep(0.01)
        while True:
            start = time.monotonic()
            if not marks or start - marks[-1][0] > 1:
                workers = sum(sum(each.cpu_times()[:2]) for each in me.children(True) if each.pid != others.pid)
                marks.append((start, time.process_time(), workers, me.memory_info().rss / 1e6))
            await asyncio.sleep(0.01)
            lags.append(time.monotonic() - start - 0.01)

    with claim(config) as run:
        async with Teardown() as teardown:
            teardown.spawn(watch(run))
            await orchestrate(config, run, teardown)
            own = time.process_time() - marks[0][1]
    steps = read_metrics(run.metrics)
    tokens, workers = sum(step["tokens/generated"] for step in steps), max(mark[2] for mark in marks) - marks[0][2]
    print(f"{len(steps)} steps, {tokens / 1e6:.0f} million tokens in {marks[-1][0] - marks[0][0]:.0f} s")
    print(f"rollouts in flight, median: {np.median([step['servers/load'] for step in steps]) * NUM_SERVERS:,.0f}")
    print(f"tokens a CPU-second: {tokens / own:,.0f}, or {tokens / (own + workers):,.0f} with the reward's workers")
    print(
        "event-loop lag in ms, median, p99 and most:", *(f"{np.quantile(lags, q) * 1000:.0f}" for q in (0.5, 0.99, 1))
    )
    print("MB in each fifth of the run:", *(f"{part.mean():.0f}" for part in np.array_split(np.array(marks)[:, 3], 5)))
    print(f"MB at most: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f}")


def compare(args):
    rates = []
    with tempfile.TemporaryDirectory() as folder:
        for name, source in {"now": ROOT / "src", args.against: source_of(args.against, folder)}.items():
            command = [sys.executable, __file__, f"--steps={args.steps}", f"--rate={args.rate}", "--model", args.model]
            output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)}, text=True)
            print(f"{name}:", *output.splitlines()[-6:], sep="\n    ", flush=True)
            rates.append(int(re.search(r"CPU-second: ([\d,]+)", output)[1].replace(",", "")))
    print(f"{rates[0] / rates[1]:.2f} times as many as {args.against}")


def run_once(args, measure=measure):
    without_torch()
    log_to_terminal()
    log.setLevel("WARNING")
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(NUM_SERVERS)]
    with tempfile.TemporaryDirectory() as scratch:
        rows = (json.dumps({"prompt": f"Problem {number}. " + "Think it through. " * 40}) for number in range(5000))
        Path(scratch, "data.jsonl").write_text("\n".join(rows))
        Path(scratch, "reward.py").write_text("def sevens(completion): return completion.count('7')")
        tables = {
            "output_dir": f"{scratch}/run",
            "max_steps": args.steps,
            "groups_per_step": GROUPS_PER_STEP,
            "group_size": GROUP_SIZE,
            "model": {"name": args.model},
            "sampling": {"max_tokens": LENGTH},
            "env": [{"data": f"{scratch}/data.jsonl", "reward": f"{scratch}/reward.py:sevens"}],
            "buffer": {"max_staleness": 2 * IN_FLIGHT // (GROUPS_PER_STEP * GROUP_SIZE)},
            "inference": {"urls": [f"http://127.0.0.1:{each.getsockname()[1]}" for each in listeners]},
        }
        config = load_config(tables, [], {})
        delay = IN_FLIGHT * LENGTH / args.rate
        others = multiprocessing.get_context("fork").Process(target=play_the_rest, args=[config, listeners, delay])
        others.start()
        try:
            asyncio.run(measure(config, others))
        finally:
            others.kill()


def parser_for(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rate", type=float, default=600_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    return parser


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--against", metavar="COMMIT")
    args = parser.parse_args()
    (compare if args.against else run_once)(args)
