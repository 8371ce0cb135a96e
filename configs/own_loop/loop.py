"""Supervised steps teach a format, and then RL improves the answers:  uv run configs/own_loop/loop.py"""

import asyncio
import random
from statistics import fmean

import tandem

CONFIG = {
    "output_dir": "outputs/own_loop",
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "seq_len": 128},
    "sampling": {"max_tokens": 12},
    "trainer": {"optim": {"lr": 1e-5}},
}
rng = random.Random(0)


def problem(largest: int) -> tuple[str, str]:
    a, b = rng.randint(1, largest), rng.randint(1, largest)
    return f"What is {a} + {b}?", f"{a}+{b}={a + b}"


async def play(client: tandem.Client) -> float:
    """One group: sample it, score it, and add its gradient while the other groups are still being sampled."""
    prompt, answer = problem(30)
    replies = await client.sample(prompt, n=8)
    rewards = [float(reply.text == answer) for reply in replies]
    mean = fmean(rewards)
    await client.forward_backward(each.to_sample(reward - mean) for each, reward in zip(replies, rewards, strict=True))
    return mean


async def main() -> None:
    async with tandem.connect(CONFIG, start_trainer=True) as client:
        for _ in range(4):
            await client.forward_backward(client.supervised_sample(*problem(9)) for _ in range(16))
            metrics = await client.optim_step(lr=4e-5)
            print(f"supervised step {client.version}: loss {metrics['loss']:.3f}")
        await client.save_state("supervised")

        for _ in range(10):
            await client.save_weights_for_sampler()
            rewards = await asyncio.gather(*(play(client) for _ in range(8)))
            await client.optim_step()
            client.log({"reward/mean": fmean(rewards)})  # for `tandem report outputs/own_loop`
            print(f"RL step {client.version}: reward {fmean(rewards):.3f}")
        print("The model is in", await client.save_model("final"))


if __name__ == "__main__":
    asyncio.run(main())
