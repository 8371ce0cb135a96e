"""Writing a model with an adapter merged in. As a program, it takes the adapter, its base and the new folder."""

import shutil
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from shared.config import ModelConfig
from shared.config.merged_models import record_merge
from shared.config.model_files import ADAPTER_WEIGHTS, PROCESSOR_FILES, has_file, model_file
from shared.modeling.tokenizer import load_tokenizer, with_stop_tokens
from shared.runtime.files import publishing


def merge(adapter: str, base: str, folder: Path) -> None:
    """The result is float32, since rounding to 16 bits would lose much of a small update."""
    architecture = transformers.AutoConfig.from_pretrained(base)
    has_tower = type(architecture) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind: Any = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model = peft.PeftModel.from_pretrained(kind.from_pretrained(base, dtype=torch.float32), adapter)
    # An adapter of a language model alone matches nothing in the whole one, which peft would only warn of.
    updates = [each for name, each in model.named_parameters() if "lora_B" in name]
    if updates and not any(each.any() for each in updates):
        raise SystemExit("it changes none of that model's layers")
    with publishing(folder) as partial:
        model.merge_and_unload().save_pretrained(partial)
        if weights := model_file(adapter, ADAPTER_WEIGHTS):
            record_merge(partial, weights.parent)
        source = adapter if has_file(adapter, "tokenizer_config.json") else base
        (tokenizer := load_tokenizer(source)).save_pretrained(partial)
        generation = with_stop_tokens(model.generation_config, ModelConfig(name=base), tokenizer)
        generation.to_json_file(partial / "generation_config.json")
        for name in PROCESSOR_FILES if has_tower else ():
            if path := model_file(base, name):
                shutil.copyfile(path, partial / name)


if __name__ == "__main__":
    merge(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
