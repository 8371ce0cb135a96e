"""Dividing the CPU between the trainer and the servers."""

import ctypes
import os
import platform
import time

import psutil

MEASURE_SECONDS = 0.1


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(psutil.cpu_count() or 1))


def num_cores() -> int:
    return len(usable_cores())


def fixed_share(num_processes: int) -> dict[str, str]:
    """The variables that hold a child to an even share of all cores, unless the user has set the number."""
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, num_cores() // num_processes)))}


class CoreShare:
    """The cores of one side. Torch processes that compete for cores slow down tenfold, so each has its own.

    Make it before torch loads. `is_fixed` or OMP_NUM_THREADS fixes the number, on which a sum's last digits depend.
    """

    def __init__(self, num_processes: int, *, is_colocated: bool, for_trainer: bool, is_fixed: bool = False) -> None:
        cores = num_cores() if is_colocated else (num_cores() + for_trainer) // 2
        self._own = self._threads = max(1, cores // num_processes)
        self.is_fixed = is_fixed or "OMP_NUM_THREADS" in os.environ
        os.environ.setdefault("OMP_NUM_THREADS", str(self._own))
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # a waiting thread soon yields to a core's owner
        self._last = time.monotonic(), self._unused_seconds()

    def with_idle_cores(self) -> int:
        """This side's cores, and those that no other process has used since the last call."""
        if (elapsed := time.monotonic() - self._last[0]) >= MEASURE_SECONDS:
            unused = self._unused_seconds()
            self._threads = min(num_cores(), max(self._own, int((unused - self._last[1]) / elapsed + 0.3)))
            self._last = time.monotonic(), unused
        return self._threads

    @staticmethod
    def _unused_seconds() -> float:
        cores = usable_cores()
        idle = sum(times.idle for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
        return idle + time.process_time()


def compact_heap() -> dict[str, str]:
    """The variables for a child that runs a model on a CPU. glibc reads them only as a process starts.

    Aligning a tensor leaves a few bytes on either side. glibc would keep those in its caches for small blocks, where
    they stop freed neighbours from merging, so that the next pass's tensors do not fit between them.
    """
    own = ["glibc.malloc.tcache_count=0", "glibc.malloc.mxfast=0"]
    return {"GLIBC_TUNABLES": ":".join(filter(None, [*own, os.environ.get("GLIBC_TUNABLES")]))}  # the last one wins


def keep_freed_memory() -> None:
    """glibc gives each large tensor back to the system, and then pays a page fault for every 4 KB of the next one."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)  # the most that it allows
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages for what is larger


def return_freed_memory() -> None:
    """After work that will not come again, whose memory `keep_freed_memory` would keep for good."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
