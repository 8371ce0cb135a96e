"""Data types: a request, what a server sends back, a rollout, and its stored record."""
