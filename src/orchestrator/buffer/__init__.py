"""The staleness-bounded buffer: groups, their admission, the order of problems, and the buffer as a dataset."""
