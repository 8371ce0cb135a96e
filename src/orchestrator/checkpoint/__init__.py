"""Checkpoints: committing one, its manifest and its buffer, and a run folder's history."""
