"""A folder of its own, since it goes on vLLM's PYTHONPATH."""
