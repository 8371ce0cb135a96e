"""What an agent's calls cost the trainer and the gateway.

usage: uv run scripts/bench_agents.py trainer [--model NAME] [--episodes 4]
       uv run scripts/bench_agents.py gateway [--model NAME] [--episodes 1000]

Both drive the real gateway over HTTP. The server behind it is a stand-in, which replies with random words at once.
"""

import argparse
import asyncio
import random
import time
from statistics import median

import aiohttp
import numpy as np
import psutil

from orchestrator.data.tokenizer import Tokenizer
from orchestrator.envs.agents.gateway import Gateway
from orchestrator.envs.agents.session import Session
from orchestrator.formats.chat_format import ChatFormat
from orchestrator.rollouts.generation import Completion, Sampling
from orchestrator.rollouts.rollout import TokenSequence
from orchestrator.rollouts.tokens import TokenPayload
from shared.config import Config
from shared.runtime.teardown import Teardown

NUM_CALLS, SYSTEM_WORDS, RESULT_WORDS, REPLY_WORDS = 10, 100, 20, 15
WORDS = "a an as at be by do go he if in is it me my no of on or so to up us we".split()  # noqa: SIM905


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


class StandIn:
    def __init__(self, tokenizer, rng):
        self.tokenizer, self.rng, self.calls = tokenizer, rng, []

    async def generate(self, prompt, sampling):
        text = words(self.rng, REPLY_WORDS)
        ids = np.int32([*self.tokenizer.encode([text])[0], sampling.stop_token_ids[0]])
        logprobs = np.full(len(ids), -3, np.float32)
        self.calls.append(TokenSequence.of_prompt(prompt).with_sampled(ids, logprobs))
        return [Completion(text, ids, logprobs, "stop", None)]


async def play(config, num_episodes, num_calls):
    """All episodes are open at once. Returns each one's session, stand-in server and seconds for each call."""

    async def episode(seed):
        rng, seconds = random.Random(seed), []
        server = StandIn(format.tokenizer, rng)
        session, messages = Session(format, server, Sampling(1, 1, 999, seed), num_calls), [system]
        with gateway.serving(session) as url:
            for _ in range(num_calls):
                messages.append({"role": "user", "content": words(rng, RESULT_WORDS)})
                headers, start = {"Authorization": f"Bearer {session.key}"}, time.perf_counter()
                async with http.post(f"{url}/chat/completions", json={"messages": messages}, headers=headers) as reply:
                    messages.append((await reply.json())["choices"][0]["message"])
                seconds.append(time.perf_counter() - start)
            await all_open.wait()
        return session, server, seconds

    format = ChatFormat(Tokenizer(config.model))
    system = {"role": "system", "content": words(random.Random(-1), SYSTEM_WORDS)}
    all_open = asyncio.Barrier(num_episodes)
    async with Teardown() as teardown, aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await (gateway := Gateway(config.model.name, teardown)).start()
        return await asyncio.gather(*map(episode, range(num_episodes)))


def bench_trainer(config, num_episodes):
    from trainer.learner import Learner
    from trainer.world import join_world

    episodes, world, results = asyncio.run(play(config, num_episodes, NUM_CALLS)), join_world(), []
    for name, packing, sequences in (
        ("As Tandem trains them", "tree", [each for session, *_ in episodes for each in session.calls.sequences()]),
        ("Each call as its own sample", "flat", [each for _, server, _ in episodes for each in server.calls]),
    ):
        config.trainer.packing = packing
        learner, payload = Learner(config, world), TokenPayload(sequences=tuple(sequences))
        start = time.perf_counter()
        learner.forward_backward(payload.to_samples(np.ones(payload.size, np.float32)), 1.0)
        seconds, metrics = time.perf_counter() - start, learner.optim_step(0)
        results.append((metrics["tokens/computed"], seconds))
        print(f"{name}: {results[-1][0]:,.0f} tokens in {seconds:.1f} s, gradient norm {metrics['grad_norm']:.6g}")
        del learner
    print("That is {:.1f} times fewer tokens, and {:.1f} times as fast".format(*np.divide(results[1], results[0])))


def bench_gateway(config, num_episodes):
    asyncio.run(play(config, 1, 1))
    start, memory = time.process_time(), psutil.Process().memory_info().rss
    episodes = asyncio.run(play(config, num_episodes, NUM_CALLS))
    seconds, memory = time.process_time() - start, psutil.Process().memory_info().rss - memory
    print(
        f"{len(episodes):,} episodes open at once: {num_episodes * NUM_CALLS / seconds:,.0f} calls a CPU-second "
        f"with the client's side, and {memory / 1e6:.0f} MB more"
    )
    num_calls = config.model.seq_len * NUM_CALLS // len(episodes[0][1].calls[-1])
    [(_, server, times)] = asyncio.run(play(config, 1, num_calls))
    for end in (num_calls // 8, num_calls // 4, num_calls // 2, num_calls):
        recent = median(times[max(0, end - 9) : end])
        print(f"A call with {len(server.calls[end - 1]):,} tokens of history takes {recent * 1000:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["trainer", "gateway"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--episodes", type=int)
    args = parser.parse_args()
    if args.what == "trainer":
        bench_trainer(Config(model={"name": args.model}), args.episodes or 4)
    else:  # no model runs, so its context can be made long
        model = {"name": args.model, "seq_len": 65536, "overrides": {"max_position_embeddings": 65536}}
        bench_gateway(Config(model=model), args.episodes or 1000)
