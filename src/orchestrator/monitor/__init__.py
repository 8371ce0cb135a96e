"""What a run records and shows: metrics, the rollout log, the terminal, the report and trackers."""
