"""Public environments by name: reasoning-gym's tasks, TextArena's games and OpenEnv servers."""
