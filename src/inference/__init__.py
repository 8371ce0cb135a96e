"""Servers that generate: the embedded one, which speaks the part of vLLM's interface that Tandem uses."""
