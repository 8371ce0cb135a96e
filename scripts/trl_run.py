"""TRL's side of bench_trl.py: GRPOTrainer on a Tandem config, leaving metrics.jsonl and weights/ as Tandem does."""

import argparse
import inspect
import json
import time
from statistics import fmean

from shared.config.cli import parse
from shared.runtime.cores import keep_freed_memory
from shared.runtime.layout import RunFolder
from shared.runtime.usercode import load_callable


def train(config, keep_every, passes):
    import datasets  # after the allocator is tuned
    import transformers
    import trl

    run, [env], lengths = RunFolder(config.output_dir), config.env, []
    function, tokenizer = (
        load_callable(env.reward[0].function),
        transformers.AutoTokenizer.from_pretrained(config.model.name),
    )
    system = [{"role": "system", "content": env.system_prompt}] if env.system_prompt else []
    data = datasets.Dataset.from_json(env.data)
    data = data.map(lambda row: {"prompt": [*system, {"role": "user", "content": row["prompt"]}]})

    def reward(completions, completion_ids, **columns):
        lengths[:] = map(len, completion_ids)
        columns["completion"] = [messages[0]["content"] for messages in completions]
        columns["finish_reason"] = ["stop" if ids[-1] == tokenizer.eos_token_id else "length" for ids in completion_ids]
        return list(map(function, *(columns[name] for name in inspect.signature(function).parameters)))

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            self.start = time.perf_counter()

        def on_step_end(self, args, state, control, model, **kwargs):
            line = {"time/step": time.perf_counter() - self.start, "length/mean": fmean(lengths)}
            with run.metrics.open("a") as file:
                print(json.dumps(line), file=file)
            if state.global_step % keep_every == 0:
                model.save_pretrained(run.weights_at(state.global_step))
            self.start = time.perf_counter()

    settings = trl.GRPOConfig(
        output_dir=str(run.root),
        max_steps=config.max_steps,
        per_device_train_batch_size=config.groups_per_step * config.group_size // passes,
        gradient_accumulation_steps=passes,
        num_generations=config.group_size,
        max_completion_length=config.sampling.max_tokens,
        temperature=config.sampling.temperature,
        learning_rate=config.trainer.optim.lr,
        lr_scheduler_type="constant",
        beta=0.0,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trl.GRPOTrainer(config.model.name, reward, settings, data, callbacks=[Clock()]).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--keep-every", type=int, required=True)
    parser.add_argument("--tune-allocator", action="store_true")
    parser.add_argument("--by-group", action="store_true", help="a pass for each group, not one for the batch")
    args, flags = parser.parse_known_args()
    if args.tune_allocator:
        keep_freed_memory()
    config = parse(flags, {})
    train(config, args.keep_every, config.groups_per_step if args.by_group else 1)
