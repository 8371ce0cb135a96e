"""Tiny random models with a tokenizer of single characters."""

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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
ARCHITECTURES = {
    "llama": ("llama", _GQA | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", _GQA | {"tie_word_embeddings": False}),
    "gpt2": ("gpt2", {}),  # with dropout, learned positions and biases
    "sliding": ("mistral", _GQA | {"sliding_window": 20}),  # longer than the start-up probe
    "mixed": ("qwen3", _GQA | _MIXED_LAYERS | {"use_sliding_window": True}),
    "moe": ("qwen3_moe", _GQA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    # Tree attention does not fit the rest.
    "mamba": ("mamba", {"state_size": 4}),
    "stray window": ("llama", _GQA | {"sliding_window": 20}),  # a field that this architecture ignores
    "softcap": ("gemma2", _GQA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
    "recurrent": (
        "lfm2",
        {"intermediate_size": 48, "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    ),
}


def make_model(folder, kind="llama", seed=0, **fields):
    model_type, own = ARCHITECTURES[kind]
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_COMMON | own | fields))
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
