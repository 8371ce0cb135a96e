"""Servers that generate: stock vLLM, and an embedded one with the part of its interface that Tandem uses."""
