"""The embedded server for language models: continuous batching over a KV cache that is a prefix tree."""
