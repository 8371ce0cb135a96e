"""From data files to problems, and from a problem to the token ids of its prompt."""
