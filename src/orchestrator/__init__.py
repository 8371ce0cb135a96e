"""The orchestrator: the training loop, and all that lies between the servers and the trainer. It loads no torch."""
