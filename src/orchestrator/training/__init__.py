"""The trainer's side of the orchestrator: its client, weight sync, colocation and the simulated trainer."""
