"""Environments: from a row of the data to a prompt, from a prompt to rollouts, and from rollouts to rewards."""
