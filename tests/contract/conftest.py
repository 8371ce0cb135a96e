"""Every test here runs against the embedded server and, if TANDEM_TEST_VLLM names the program, against real vLLM."""

import json
import os
import urllib.request
from contextlib import contextmanager

import pytest

from tests.support.models import make_model
from tests.support.processes import Command
from tests.support.project import Project
from tests.support.threads import free_port, wait_until

VLLM = os.environ.get("TANDEM_TEST_VLLM")
SHAPE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "intermediate_size": 64}
KEY = "the-key-of-these-servers"
LONG = "--model.seq-len 512"
needs_vllm = [pytest.mark.slow, pytest.mark.skipif(not VLLM, reason="TANDEM_TEST_VLLM is not set")]


def pytest_itemcollected(item):
    """vLLM is slow to start, so a test that starts one for itself is exhaustive."""
    if "vllm" in item.name.partition("[")[2] and "server" not in item.fixturenames:
        item.add_marker(pytest.mark.exhaustive)


@pytest.fixture(scope="package", params=["embedded", pytest.param("vllm", marks=needs_vllm)])
def backend(request):
    """The flags that choose it."""
    program = f"--inference.vllm-command {VLLM}" if request.param == "vllm" else ""
    return f"{LONG} --inference.backend {request.param} {program} --inference.kv-cache-gb 0.05"


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """With tied embeddings, and sampling defaults that must have no effect."""
    folder = make_model(tmp_path_factory.mktemp("contract"), **SHAPE)
    path = folder / "generation_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"do_sample": True, "top_k": 2, "repetition_penalty": 2.0})
    )
    return folder


@pytest.fixture(autouse=True)
def api_key(monkeypatch):
    monkeypatch.setenv("TANDEM_API_KEY", KEY)


@pytest.fixture
def project(tmp_path, model):
    """Its prompts span several of vLLM's cache blocks, and come up again in every step."""
    project = Project(tmp_path, model)
    project.write_data("train.jsonl", [{"prompt": "abc 123 " * 35 + str(number)} for number in range(4)])
    return project


class ServerProcess:
    def __init__(self, project, flags):
        self._project, self._port = project, free_port()
        self._flags = f"{flags} --inference.port {self._port}"
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self):
        args = self._project.args(self._flags)
        self.command = Command("inference", args, self._project.folder, {"TANDEM_API_KEY": KEY})
        return self

    def wait(self):
        def is_up():
            assert self.command.process.poll() is None, self.command.output
            try:
                return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.url}/health").status
            except OSError:
                return False

        wait_until(is_up, 300)


@contextmanager
def serving(project, flags):
    server = ServerProcess(project, flags).start()
    try:
        server.wait()
        yield server
    finally:
        server.command.kill_all()


@pytest.fixture(scope="package")
def server(backend, model, tmp_path_factory):
    # This server takes its defaults from the model's files, as one that someone else started would.
    own_defaults = '--inference.vllm-args ["--generation-config=auto"]' if "vllm" in backend else ""
    with serving(Project(tmp_path_factory.mktemp("server"), model), f"{backend} {own_defaults}") as server:
        yield server
