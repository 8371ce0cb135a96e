"""What every process needs from the system: child processes, files, logs, the clock and teardown."""
