"""Rollouts: what one is, how it is stored, and producing them for training and for evaluation."""
