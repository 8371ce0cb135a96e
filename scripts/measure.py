"""Running a command while watching the memory of all its processes."""

import json
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil


def run_and_measure(command, log_path):
    """Returns the peak memory in GB, with pages that processes share counted once. Linux only."""
    peak = most_resident = 0
    with Path(log_path).open("w") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(True)]
                # The exact figure walks the page tables, which would slow the command if it were taken all the time.
                if (resident := sum(each.memory_info().rss for each in family)) > 1.02 * most_resident:
                    peak, most_resident = max(peak, sum(each.memory_full_info().pss for each in family)), resident
            time.sleep(0.5)
    if process.returncode:
        raise SystemExit(f"{command[0]} failed:\n{Path(log_path).read_text()[-3000:]}")
    return peak / 1e9


def read_metrics(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]
