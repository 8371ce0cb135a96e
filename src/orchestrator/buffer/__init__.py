"""The staleness-bounded buffer: groups, their admission, and the order of problems."""
