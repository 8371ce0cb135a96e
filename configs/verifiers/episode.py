# /// script
# requires-python = ">=3.11"
# dependencies = ["verifiers>=0.4,<0.5"]
# ///
"""Plays one episode of a `verifiers` environment, and prints its reward. It runs in a Python environment of its own.

uv run --script episode.py ENV.toml --list 200 > train.jsonl    # a row for each of its first 200 tasks
uv run --script episode.py ENV.toml < ROW                       # as `agent_command` does
"""

import argparse
import asyncio
import json
import os
import sys
import tomllib
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path

from verifiers.v1.clients import EvalClientConfig, ModelContext
from verifiers.v1.utils.loaders import load_environment, resolve_env_config


async def play(env, number):
    client = EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY")
    async with env.serving():
        episode = await env.run_episode(next(islice(env.taskset, number, None)), ModelContext("policy", client))
    if not episode.ok:
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        sys.exit(" ".join(f"the episode failed: {errors[-1:]}".split()))
    return sum(trace.reward for trace in episode.traces) / len(episode.traces)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--list", type=int)
    args = parser.parse_args()
    with redirect_stdout(sys.stderr):
        env = load_environment(resolve_env_config(tomllib.loads(args.config.read_text())))
        if args.list:
            lines = [json.dumps({"task": number}) for number, _ in enumerate(islice(env.taskset, args.list))]
        else:
            lines = [asyncio.run(play(env, json.load(sys.stdin)["task"]))]
    print(*lines, sep="\n")
