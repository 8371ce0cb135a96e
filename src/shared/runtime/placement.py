"""Dividing this machine's GPUs between the trainer's ranks and the servers."""

import os
import shutil
import subprocess
from dataclasses import dataclass

import psutil

from shared.config import Config
from shared.errors import InputError

DRIVER_ADVICE = (
    "PyPI's torch is built for CUDA 13, which needs NVIDIA driver 580 or newer. "
    'To use the CPU, set CUDA_VISIBLE_DEVICES="".'
)


@dataclass(frozen=True)
class Placement:
    """Which GPUs train, and which serve."""

    ranks: int  # they take the first GPUs; 0 if the servers have the machine to themselves
    server_gpus: list[list[str]]  # for each server to start; with no GPU there is one server, and it has none
    is_colocated: bool


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. Asking torch would take seconds."""
    if not shutil.which("nvidia-smi"):
        return []
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in listed.split(",") if gpu.strip() not in ("", "-1")]
    lines = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout.splitlines()
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in lines))]


@dataclass(frozen=True)
class Gpu:
    """What matters about a kind of GPU."""

    memory: float  # bytes
    capability: float  # CUDA's, such as 7.5 for a T4


def weakest_gpu() -> Gpu | None:
    """The least memory and the lowest capability among the visible GPUs."""
    if not (visible := visible_gpus()):
        return None
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    lines = subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()
    rows = [row for line in lines if len(row := line.split(", ")) == 4]
    if not rows:
        raise InputError(f"nvidia-smi cannot describe the GPUs. {DRIVER_ADVICE}")
    rows = [row for row in rows if row[0] in visible or row[1].startswith(tuple(visible))] or rows  # as under MIG
    host = psutil.virtual_memory().total  # a GPU that shares the host's memory reports none
    return Gpu(min(int(row[2]) << 20 if row[2].isdigit() else host for row in rows), min(float(row[3]) for row in rows))


def served_gpus(config: Config, gpus: list[str]) -> dict[str, list[str]]:
    """The last ones, for each further model that Tandem serves. They are its alone, but for a machine's only GPU."""
    taken, left = {}, gpus
    for key, model in config.served_models.items():
        if model.urls:
            continue
        if model.gpus > max(1, len(left) - 1):
            raise InputError(
                f"{key}.gpus = {model.gpus} leaves none of the {len(gpus)} visible GPUs for the student. "
                f"Lower it, or run the {key} elsewhere and set {key}.urls."
            )
        taken[key], left = left[-model.gpus :], left[: -model.gpus]
    return taken


def place(config: Config, gpus: list[str]) -> Placement:
    inference, ranks, width = config.inference, config.trainer.ranks, config.inference.tensor_parallel
    served = served_gpus(config, gpus)
    gpus = gpus[: len(gpus) - sum(map(len, served.values()))] or gpus
    if inference.urls or not config.uses_servers:
        return Placement(ranks or len(gpus) or 1, [], bool(inference.colocate))
    if not gpus:
        if inference.gpus or width > 1:
            raise InputError("inference.gpus and inference.tensor_parallel need GPUs, but none is visible")
        return Placement(ranks or 1, [[]], bool(inference.colocate))

    is_colocated = len(gpus) == 1 if inference.colocate is None else inference.colocate
    if is_colocated:
        ranks, num_serving = ranks or len(gpus), inference.gpus or len(gpus)
    else:
        spare = len(gpus) - ranks if ranks else (len(gpus) + 1) // 2
        num_serving = inference.gpus or max(width, spare // width * width)
        ranks = ranks or max(1, len(gpus) - num_serving)
    if (max(ranks, num_serving) if is_colocated else ranks + num_serving) > len(gpus):
        raise InputError(
            f"trainer.ranks = {ranks} and inference.gpus = {num_serving} do not fit on the {len(gpus)} visible GPUs"
            f"{''.join(f' that the {key} leaves' for key in served)}. "
            "Lower one of them, or set inference.colocate = true."
        )
    if num_serving % width:
        raise InputError(f"inference.gpus = {num_serving} is no multiple of inference.tensor_parallel = {width}")
    serving = gpus[-num_serving:]
    return Placement(ranks, [serving[start : start + width] for start in range(0, num_serving, width)], is_colocated)


def place_servers_alone(config: Config, gpus: list[str]) -> Placement:
    """They get the GPUs that they would take turns on, and have nobody to take turns with."""
    sharing = config.model_copy(deep=True)
    sharing.inference.colocate, sharing.trainer.ranks = True, None
    return Placement(0, place(sharing, gpus).server_gpus, is_colocated=False)
