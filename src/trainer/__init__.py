"""The trainer: a ZeroMQ service that computes gradients and updates the model on 1 to N FSDP ranks."""
