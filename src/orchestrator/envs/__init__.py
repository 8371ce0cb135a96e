"""Environments: from a row of the data to episodes, with tools, agents and public environments."""
