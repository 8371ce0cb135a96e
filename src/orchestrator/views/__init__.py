"""What people see of a run: the terminal, the report, and experiment trackers."""
