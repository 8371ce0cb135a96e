"""Tiny random models that see, and what transformers alone makes of a prompt with images."""

import io

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from tests.support import models

QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TILE_TOKENS = ["<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"]
TILE_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_TEMPLATE = (  # as SmolVLM's, it drops content that is plain text
    "<s>{% for m in messages %}{% if m.role == 'assistant' %}:{% endif %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}:{% endif %}"
)
_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2}
_NEWER = _TOWER | {"hidden_size": 64, "intermediate_size": 32, "out_hidden_size": 64}
_QWEN3 = _NEWER | {"num_position_embeddings": 16}
_TILED = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_TILED |= {"image_size": 16, "patch_size": 4}
_TEXT = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "intermediate_size": 64}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6], "partial_rotary_factor": 1.0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID = models.ARCHITECTURES["hybrid"][1] | _TEXT
FAMILIES = {  # the text config's own fields, and the tower's
    "idefics3": ({"model_type": "llama"}, _TILED),
    "smolvlm": ({"model_type": "llama"}, _TILED),
    "qwen2_vl": ({}, _TOWER | {"embed_dim": 64, "hidden_size": 64}),
    "qwen2_5_vl": ({}, _NEWER | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": ({}, _QWEN3 | {"deepstack_visual_indexes": [0, 1]}),
    "qwen3_vl_moe": (_EXPERTS, _QWEN3 | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (_HYBRID, _QWEN3),
    "qwen3_5_moe": (_HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16}, _QWEN3),
}


def make_vlm(folder, kind, seed=0):
    is_qwen = kind.startswith("qwen")
    special = QWEN_TOKENS if is_qwen else TILE_TOKENS
    vocab, (text, tower) = models.VOCAB + special, FAMILIES[kind]
    image = "<|vision_start|><|image_pad|><|vision_end|>" if is_qwen else "<image>"
    tokenizer = models.make_tokenizer(vocab, _TEMPLATE.replace("IMAGE", image))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<end>", *special]})
    text = models._COMMON | _TEXT | text | {"vocab_size": len(vocab), "initializer_range": 0.1}
    if is_qwen:
        names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
        own = dict(zip(names, map(vocab.index, special), strict=True))
        text |= {"rope_parameters": _ROPE | ({"mrope_interleaved": True} if "3" in kind else {})}
        processor = Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    else:
        own = {"image_token_id": vocab.index("<image>"), "scale_factor": 2, "pad_token_id": None}
        make = Idefics3ImageProcessorPil if kind == "idefics3" else SmolVLMImageProcessorPil
        processor = make(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        (folder / "processor_config.json").write_text('{"image_seq_len": 4}')
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, text_config=text, vision_config=tower | {"initializer_range": 0.2}, **own)
    model = AutoModelForImageTextToText.from_config(config)
    for each in (model, tokenizer, processor):
        each.save_pretrained(folder)
    return folder


def picture(seed, size=(24, 16), format="PNG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def load_whole(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


def reference_logprobs(model, token_ids, positions, images):
    """With nothing of Tandem's: the whole model's own forward, from the pixels."""
    tokens, positions = torch.tensor([list(token_ids)]), torch.as_tensor(list(positions))
    inputs = {}
    if images:
        processor = AutoImageProcessor.from_pretrained(model.name_or_path, backend="pil")
        inputs = dict(processor(images=[[Image.open(io.BytesIO(each)) for each in images]], return_tensors="pt"))
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (tokens == model.config.image_token_id).long()
    model.base_model.rope_deltas = None  # Qwen-VL keeps those of its last call
    logprobs = model(input_ids=tokens, use_cache=False, **inputs).logits[0].log_softmax(-1)
    return logprobs[positions - 1, tokens[0, positions]]


def give_pictures(project, num_rows=8):
    """Rows with the same words and different pictures, and one with two pictures and one with none."""
    for number in range(num_rows):
        (project.folder / f"{number}.png").write_bytes(picture(number))
    (project.folder / "tall.jpg").write_bytes(picture(99, (12, 40), "JPEG"))
    rows = [{"prompt": "abc", "image": f"{number}.png", "answer": number} for number in range(num_rows - 2)]
    rows += [{"prompt": "a<image>b<image>", "image": ["tall.jpg", "0.png"], "answer": 1}]
    rows += [{"prompt": "abc", "image": [], "answer": 2}]
    project.write_data("train.jsonl", rows)
    project.write_data("test.jsonl", rows[:2])
    project.configure(image_column="image")
    return rows


def images_of(project, row):
    names = row["image"] if isinstance(row["image"], list) else [row["image"]]
    return [(project.folder / name).read_bytes() for name in names]
