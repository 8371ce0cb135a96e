"""The messages between orchestrator and trainer, and the sockets that carry them."""
