"""Dividing this machine between the trainer and the servers."""

import os

import psutil

from shared.config import Config


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1


def limit_threads(config: Config, *, for_trainer: bool) -> None:
    """Give each side its own cores: torch processes that compete slow down tenfold. Call before torch loads."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", config.trainer.ranks))
    server_cores = num_cores() // 2
    threads = (num_cores() - server_cores) // ranks if for_trainer else server_cores
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, threads)))
