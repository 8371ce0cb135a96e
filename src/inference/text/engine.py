"""Continuous batching: each step admits what fits, and gives every running sequence one more token."""

import torch
from torch.nn.functional import linear
from transformers import PreTrainedModel

from inference.adapters import Adapters
from inference.backend import BaseEngine
from inference.text.products import FastestForm
from inference.text.projections import Projection, layers_by_input
from inference.text.reloading import detach_from_files, reload_in_place
from inference.text.runners import PlainRunner, TreeRunner
from inference.text.sampling import sample
from inference.text.sequences import Sequence
from shared.config import Config
from shared.modeling import onednn
from shared.modeling.architecture import load_architecture
from shared.modeling.fast_path import use_tree_attention
from shared.modeling.loading import attention_shapes, blocks_of, borrow_idle_cores, compute_dtype, load_model
from shared.modeling.routers import Routers, check_replayable
from shared.modeling.vision.encoder import EncodedPrompt, ImageEncoder
from shared.runtime.cores import CoreShare, return_freed_memory
from shared.runtime.logs import log

MAX_RUNNING = 512
MAX_SLOTS = 1 << 20
TOKENS_BETWEEN_TRIMS = 1000  # of the heap. The next pass pays a page fault for all that it takes again.


class Engine(BaseEngine[Sequence]):
    """Generates the completions of a language model."""

    def __init__(self, config: Config, cores: CoreShare | None = None) -> None:
        super().__init__(cores)
        check_replayable(config)
        self._architecture = load_architecture(config.model)
        self._dtype = compute_dtype(config.model, self._device)
        if self._device.type == "cpu" and self._dtype == torch.float32:
            onednn.keep_few_kernels()
        model = load_model(config.model.name, self._architecture, self._dtype)
        model.to(self._device)
        detach_from_files(model)
        self.vocab_size = model.config.get_text_config().vocab_size
        self._capacity = max(config.model.seq_len, _slots_in(config.inference.kv_cache_gb * 2**30, model))
        multiply = linear if config.deterministic else FastestForm()
        groups = layers_by_input(model) if self._device.type == "cpu" else []
        self._projections = [Projection(layers, multiply) for layers in groups]
        return_freed_memory()  # that of the layers' separate weights
        reason = use_tree_attention(model, keeps_cache=True)
        if reason:
            log.warning(f"This model generates one sequence at a time, which is exact but slower: {reason}")
        self._runner = PlainRunner(model) if reason else TreeRunner(model, self._capacity)
        self._runner.routers = Routers(model) if config.trainer.routing_replay else None
        self.adapters = Adapters(model)
        self.progress.watch(model)
        for block in blocks_of(model):  # a pass over many prompts takes seconds, in which the trainer starts or stops
            block.register_forward_pre_hook(lambda *_: borrow_idle_cores(cores))
        self._encoder = ImageEncoder(config.model, self._dtype, self._device, config.output_dir)
        self._encoder.on_load = self.progress.watch
        self._trimmed_at = 0

    def step(self) -> list[Sequence]:
        """Returns the sequences that finished."""
        self.running = [sequence for sequence in self.running if not sequence.finish_reason]
        self._admit()
        borrow_idle_cores(self._cores)
        running = self.running
        self._encode_images()
        self._runner.make_room(running)
        for adapter, is_quantized in dict.fromkeys(sequence.weights for sequence in running):
            batch = [sequence for sequence in running if sequence.weights == (adapter, is_quantized)]
            if adapter and adapter not in self.adapters.names.values():  # it was unloaded under them
                for sequence in batch:
                    sequence.finish_reason = "abort"
                continue
            for projection in self._projections:
                projection.is_quantized = is_quantized
            with self.adapters.using(adapter), torch.inference_mode():
                logits, rows = self._runner.logits(batch)
                drawn = sample(logits, rows, batch)
            for sequence, token, logprob in zip(batch, *drawn, strict=True):
                sequence.append(token, logprob)
            self.num_actions += len(batch)
        self.running = [sequence for sequence in running if not sequence.finish_reason]
        if not self.has_work and self.num_actions - self._trimmed_at >= TOKENS_BETWEEN_TRIMS:
            self._trim()  # it now waits for the trainer, whose peak is yet to come
        return [sequence for sequence in running if sequence.finish_reason]

    def forget(self) -> None:
        self._runner.clear()

    def sleep(self) -> None:
        """Leave the device to the trainer. Running sequences keep their tokens."""
        self._runner.release()
        self._runner.model.to(torch.device("cpu"))
        torch.cuda.empty_cache()

    def wake(self) -> None:
        self._runner.model.to(self._device)

    def reload(self, path: str) -> None:
        """Take new weights. Running sequences go on, with their cache computed anew."""
        for name in list(self.adapters.names):
            self.adapters.unload(name)
        self._runner.release()  # an evaluation fills far more of the cache than a step does
        for projection in self._projections:
            projection.forget_int8()
        self._trim()
        reload_in_place(self._runner.model, path, self._architecture, self._dtype)

    def _trim(self) -> None:
        return_freed_memory()
        self._trimmed_at = self.num_actions

    def _encode_images(self) -> None:
        done: dict[int, EncodedPrompt] = {}  # for each request
        for sequence in [each for each in self.running if each.images and not each.encoded]:
            if (key := id(sequence.prompt)) not in done:
                done[key] = self._encoder.encode(sequence.prompt, sequence.images)
            sequence.encoded = done[key]

    def _admit(self) -> None:
        """Reserve room for each sequence's longest reply, so that none ever has to be set aside."""
        arrived = [self.waiting.popleft() for _ in range(len(self.waiting))]
        self.waiting.extendleft(sorted(arrived, key=lambda sequence: sequence.priority)[::-1])
        prompts = {id(sequence.prompt): len(sequence.prompt) for sequence in self.running}  # one for each request
        reserved = sum(prompts.values()) + sum(sequence.max_tokens for sequence in self.running)
        while self.waiting and len(self.running) < MAX_RUNNING:
            sequence = self.waiting[0]
            if not sequence.finish_reason:
                reserved += sequence.max_tokens + (0 if id(sequence.prompt) in prompts else len(sequence.prompt))
                if reserved > self._capacity:
                    return
                prompts[id(sequence.prompt)] = len(sequence.prompt)
                self.running.append(sequence)
            self.waiting.popleft()


def _slots_in(num_bytes: float, model: PreTrainedModel) -> int:
    num_values = sum(2 * num_key_heads * head_dim for _, num_key_heads, head_dim in attention_shapes(model))
    return min(MAX_SLOTS, int(num_bytes / (num_values * model.dtype.itemsize)))
