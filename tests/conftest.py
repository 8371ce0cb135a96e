"""Imports wait until `pytest_configure`: CUDA reads its visible devices only once, and `-m gpu` needs few packages."""

import functools
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"  # tests talk only to servers that they start
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its idle threads spin
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of thousands of processes would compile what it imports
sys.dont_write_bytecode = False
USERS_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
os.environ["CUDA_VISIBLE_DEVICES"] = ""


def is_gpu_run(config):
    return config.option.markexpr.strip() == "gpu"


def pytest_configure(config):
    if is_gpu_run(config):
        del os.environ["CUDA_VISIBLE_DEVICES"]
        os.environ.update({} if USERS_GPUS is None else {"CUDA_VISIBLE_DEVICES": USERS_GPUS})
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # as the trainer sets it
        return
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    if is_gpu_run(session.config) or session.config.pluginmanager.has_plugin("dsession"):  # xdist's runs no test
        return (yield)
    from shared.runtime.processes import collect_rarely, large_imports

    collect_rarely()
    with large_imports():
        import orchestrator.run  # noqa: F401
        import tests.support.threads  # noqa: F401

        return (yield)


def pytest_ignore_collect(collection_path, config):
    is_other = collection_path.parent == Path(__file__).parent and collection_path.name != "gpu"
    return True if is_other and is_gpu_run(config) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("sandbox") and not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap")


@pytest.fixture(autouse=True)
def ordinary_kernels():
    """A deterministic trainer on a thread changes them for the whole process."""
    import torch

    yield
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session", autouse=True)
def no_wait_for_the_disk():
    """No test cuts the power. The commands that tests start still wait."""
    with mock.patch("os.fsync", os.fstat):
        yield


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    from tests.support.models import make_model

    return functools.cache(lambda kind: make_model(tmp_path_factory.mktemp(kind.replace(" ", "_")), kind))


@pytest.fixture(scope="session")
def pipeline_of(tmp_path_factory):
    from tests.support.pipelines import make_pipeline  # diffusers takes seconds to import

    return functools.cache(lambda kind: make_pipeline(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def vlm_of(tmp_path_factory):
    from tests.support.vision import make_vlm

    return functools.cache(lambda kind: make_vlm(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture
def project(tmp_path, model_of):
    from tests.support.project import Project

    return Project(tmp_path, model_of("llama"))


@pytest.fixture
def start_server(project):
    from tests.support.threads import ServerThread

    servers = []

    def start(hook=None, flags=""):
        servers.append(ServerThread(project.config(flags), hook).start())
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def train(project, server):
    """A whole run against `server`, with real sockets and no new trainer process."""
    from tests.support.threads import orchestrate_here, trainer_thread, urls_flag

    def train(flags="", beside=None):
        config = project.config(f"{urls_flag(server)} {flags}")
        with trainer_thread(config) as trainer:
            orchestrate_here(config, beside)
        return trainer

    return train


@pytest.fixture
def command(project):
    from tests.support.processes import Command

    started = []

    def start(name, flags="", env=None, args=None):
        started.append(Command(name, project.args(flags) if args is None else args, project.folder, env))
        return started[-1]

    yield start
    for each in started:
        each.kill_all()
