def printed(completion):
    """episode.py prints the environment's own reward."""
    return float(completion)
