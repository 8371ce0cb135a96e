"""The servers as the orchestrator sees them: requests, routing, health, and the weights that each holds."""
