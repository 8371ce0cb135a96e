"""Environments: from a prompt to episodes, and from episodes to rewards and advantages."""
