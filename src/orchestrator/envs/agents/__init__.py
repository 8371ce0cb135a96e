"""A user's own agent as an environment: the gateway that it calls, and its calls as token sequences."""
