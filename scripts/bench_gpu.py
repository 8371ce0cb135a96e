"""The trainer's GPU path on a randomly initialised model of Qwen3-0.6B's shape. It downloads nothing.

usage: uv run scripts/bench_gpu.py [--peak-tflops 989] [--micro-batch-tokens 8192] [--tiny]

It checks the gradient against plain float32 training, and then times tree and flat packing. It exits with 1 if the
gradient is off, or FlexAttention cannot be used. --tiny shrinks everything, to try the script itself on a CPU.
"""

import argparse
import gc
import tempfile
import time

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, Qwen3Config

from shared.config import Config
from shared.rpc.samples import Sample
from trainer.learner import Learner
from trainer.world import join_world

QWEN = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "vocab_size": 151936, "head_dim": 128}
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 512, "head_dim": 16}
GROUP_SIZE, MAX_GRADIENT_ERROR = 8, 0.05  # bfloat16 keeps 8 bits, and its errors add up over the layers


def make_groups(rng, count, prompt_length, completion_length, vocab_size):
    samples = []
    for _ in range(count):
        prompt = rng.integers(vocab_size, size=prompt_length)
        for advantage in rng.normal(size=GROUP_SIZE):
            tokens = np.concatenate([prompt, rng.integers(vocab_size, size=completion_length)])
            logprobs = np.full(completion_length, -np.log(vocab_size))
            samples.append(Sample.of(tokens, range(prompt_length, len(tokens)), logprobs, advantage))
    return samples


def gradient_error(learner, folder, samples):
    """Of the cross-entropy, relative to a loop over whole rollouts through the model's own forward."""
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(learner.world.device)
    for sample in samples:
        tokens, positions = (
            torch.tensor(each, device=plain.device).long() for each in (sample.tokens, sample.positions)
        )
        logits = plain(tokens[None]).logits[0, positions - 1]
        torch.nn.functional.cross_entropy(logits, tokens[positions], reduction="sum").backward()
    learner.forward_backward(samples, 1.0, "cross_entropy")
    error = size = 0.0
    for name, parameter in plain.named_parameters():
        found = learner.parameters[name].grad
        error += ((found.full_tensor() if isinstance(found, DTensor) else found) - parameter.grad).square().sum().item()
        size += parameter.grad.square().sum().item()
    learner.discard_gradient()
    return (error / size) ** 0.5


def flops_of(samples, learner):
    """Forward and backward, of the tokens that are computed. Nothing that is computed again counts."""
    model = learner.policy.model
    head = model.get_output_embeddings().weight.numel()
    blocks = sum(each.numel() for each in model.base_model.layers.parameters())
    config, total = model.config, 0
    attention = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    for tree in learner.policy.pack(samples):
        total += blocks * len(tree.tokens) + head * len(set(tree.predictors)) + attention * int((tree.depths + 1).sum())
    return 6 * total


def time_steps(learner, samples, steps=3):
    """The first two steps compile, and are not timed. The rate of 0 keeps the weights for the next check."""
    for step in range(2 + steps):
        if step == 2:
            start = time.perf_counter()
            if torch.cuda.is_available():
                torch.cuda.reset_peak_memory_stats()
        learner.forward_backward(samples, 1.0)
        learner.optim_step(0.0)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def main(args):
    if not (args.tiny or torch.cuda.is_available()):
        raise SystemExit("There is no GPU. --tiny tries the script on a CPU.")
    world, rng, shape = join_world(), np.random.default_rng(0), TINY if args.tiny else QWEN
    long, short = (128, 16) if args.tiny else (2048, 256)
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", "with torch", torch.__version__)
    with tempfile.TemporaryDirectory() as folder:
        architecture = Qwen3Config(**shape, num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True)
        AutoModelForCausalLM.from_config(architecture).save_pretrained(folder)
        model = {"name": folder, "seq_len": long + short, "dtype": "bfloat16"}
        learner = Learner(Config(model=model, trainer={"micro_batch_tokens": args.micro_batch_tokens}), world)
        print("attention:", "FlexAttention" if learner.policy.uses_flex else "SDPA tiles")
        errors = []
        for lengths in ((long, short), (short, long)):
            errors.append(gradient_error(learner, folder, make_groups(rng, 1, *lengths, shape["vocab_size"])))
            gc.collect()
            print(f"prompts of {lengths[0]}, completions of {lengths[1]}: gradient error {errors[-1]:.3f}")
            samples, seconds = make_groups(rng, 2 if args.tiny else 16, *lengths, shape["vocab_size"]), {}
            for packing in ("tree", "flat"):
                learner.config.packing = packing
                seconds[packing] = time_steps(learner, samples)
                rate = len(samples) * sum(lengths) / seconds[packing]
                utilisation = flops_of(samples, learner) / seconds[packing] / (args.peak_tflops * 1e12)
                memory = torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_available() else 0
                print(f"  {packing}: {rate:,.0f} tokens a second, {utilisation:.1%} MFU, {memory:.1f} GB on the GPU")
            learner.config.packing = "tree"
            print(f"  tree is {seconds['flat'] / seconds['tree']:.2f} times as fast as flat")
    return int(not (max(errors) < MAX_GRADIENT_ERROR and (learner.policy.uses_flex or args.tiny)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peak-tflops", type=float, default=989, help="dense bfloat16; the default is an H100 SXM's")
    parser.add_argument("--micro-batch-tokens", type=int, default=8192)
    parser.add_argument("--tiny", action="store_true")
    raise SystemExit(main(parser.parse_args()))
