"""Dividing this machine between the trainer and the servers."""

import ctypes
import os
import platform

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


def keep_freed_memory() -> None:
    """glibc gives each large tensor back to the system, and then pays a page fault for every 4 KB of the next one."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)  # the most that it allows
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages for what is larger
