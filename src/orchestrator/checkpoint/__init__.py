"""Checkpoints: committing one, its manifest, a run folder's history, and migrations from older formats."""
