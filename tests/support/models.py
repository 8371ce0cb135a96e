"""Tiny random models with a tokenizer of single characters."""

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

BOS, EOS, SECOND_EOS = 0, 1, 2
VOCAB = ["<s>", "</s>", "<end>", "?", *"abcdefgh0123456789 :\n"]
TEMPLATE = "<s>{% for m in messages %}{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}:{% endif %}"

_COMMON = {
    "vocab_size": len(VOCAB),
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,  # large enough for attention to matter
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_GQA = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_MIXED_LAYERS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "head_dim": 32}
_HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 8}
_PER_LAYER = {"vocab_size_per_layer_input": len(VOCAB), "hidden_size_per_layer_input": 8, "global_head_dim": 16}
ARCHITECTURES = {
    "llama": ("llama", _GQA | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", _GQA | {"tie_word_embeddings": False}),
    "gpt2": ("gpt2", {}),  # with dropout, learned positions and biases
    "sliding": ("mistral", _GQA | {"sliding_window": 20}),  # longer than the start-up probe
    "mixed": ("qwen3", _GQA | _MIXED_LAYERS | {"use_sliding_window": True}),
    "moe": ("qwen3_moe", _GQA | _EXPERTS),
    "softcap": ("gemma2", _GQA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "sliding_window": 20}),
    "gemma3": ("gemma3_text", _GQA | _MIXED_LAYERS),
    # Its two kinds of layer have heads of two sizes. It does not scale attention, so large weights magnify rounding.
    "gemma4": ("gemma4_text", _GQA | _MIXED_LAYERS | _PER_LAYER | {"initializer_range": 0.05}),
    "scaled": ("granite", _GQA | {"logits_scaling": 4.0, "attention_multiplier": 0.5, "residual_multiplier": 0.7}),
    "sinks": ("gpt_oss", _GQA | _MIXED_LAYERS | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "hybrid": ("qwen3_5_text", _GQA | _HYBRID),
    "hybrid moe": ("qwen3_5_moe_text", _GQA | _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16}),
    "own head": ("minicpm3", _LATENT | {"dim_model_base": 8, "intermediate_size": 48, "num_key_value_heads": 4}),
    # Tree attention does not fit the rest.
    "mamba": ("mamba", {"state_size": 4}),
    "stray window": ("llama", _GQA | {"sliding_window": 20}),  # a field that this architecture ignores
    "recurrent": (
        "lfm2",
        {"intermediate_size": 48, "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    ),
}


def make_model(folder, kind="llama", seed=0, **fields):
    model_type, own = ARCHITECTURES[kind]
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_COMMON | own | fields))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log") and "linear_attn" in name:  # as it is drawn, a state is forgotten within a token
            parameter.data -= 5
    model.generation_config.eos_token_id = [EOS, SECOND_EOS]
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_tokenizer(vocab=VOCAB, template=TEMPLATE):
    """Both its template and its post-processor add BOS."""
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocab)}, [], unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=["<end>"],
        chat_template=template,
    )


def load_reference(folder, **fields):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32, **fields)


def reference_logprobs(model, prompt, completion, temperature=1.0):
    """With nothing of Tandem's: one sequence through the model's own forward."""
    tokens = torch.tensor([*prompt, *completion], dtype=torch.long)
    logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1).gather(1, tokens[len(prompt) :, None])[:, 0]


def make_multimodal_model(folder, **fields):
    """A Qwen3.5 with a vision tower, as those are published."""
    torch.manual_seed(0)
    text = _COMMON | ARCHITECTURES["hybrid"][1] | {"tie_word_embeddings": True} | fields
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": text["hidden_size"],
    }
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision, tie_word_embeddings=True)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder, max_shard_size="200KB")
    (folder / "preprocessor_config.json").write_text('{"patch_size": 16}')
    make_tokenizer().save_pretrained(folder)
    return folder


_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960, "num_attention_heads": 32}
_DENSE = _QWEN3 | {"model_type": "qwen3", "num_key_value_heads": 8, "num_hidden_layers": 36}
REAL_SHAPES = {
    "Qwen/Qwen3-0.6B": _DENSE
    | {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
    },
    "Qwen/Qwen3-4B": _DENSE | {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    "Qwen/Qwen3-8B": _DENSE | {"hidden_size": 4096, "intermediate_size": 12288},
    "Qwen/Qwen3-32B": _DENSE
    | {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64},
    "Qwen/Qwen3-30B-A3B": _QWEN3
    | {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}


def make_config_only(folder, name):
    """A folder with the shape of a published model, and no weights."""
    AutoConfig.for_model(**REAL_SHAPES[name]).save_pretrained(folder)
    return folder


def gap_of(learner, samples, temperature):
    """The mean distance between the trainer's log-probabilities and the samples' own."""
    pairs = zip(learner.score(samples, temperature), samples, strict=True)
    return torch.cat([torch.tensor(own - sample.logprobs) for own, sample in pairs]).abs().mean().item()
