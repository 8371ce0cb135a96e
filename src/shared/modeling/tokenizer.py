"""Loading a model's tokenizer, in the same way in every process and environment."""

from typing import Any

from transformers import AutoTokenizer


def load_tokenizer(name: str, **options: Any) -> Any:
    """Where vLLM is installed, a Mistral model would otherwise get another class, which has no chat template."""
    return AutoTokenizer.from_pretrained(name, mistral_format=False, **options)
