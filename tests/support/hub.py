"""A stand-in for the Hugging Face hub on loopback, with the routes that `datasets` and transformers use."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq

_FILE = re.compile(r"(?:/datasets)?/(?P<repo>[^/]+/[^/]+)/(?P<route>resolve)/(?P<revision>[^/]+)/(?P<path>.+)")
_API = re.compile(
    r"/api/(?:datasets|models)/(?P<repo>[^/]+/[^/]+)"
    r"(?:/(?P<route>revision|tree|paths-info)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)
TOKEN = "hf_of_the_stand_in"


def write_repository(folder, subsets):
    """Parquet files and a card, laid out as `push_to_hub` does. `subsets` has the rows of each subset's splits."""
    configs = []
    for subset, splits in subsets.items():
        (folder / subset).mkdir(parents=True)
        for split, rows in splits.items():
            pq.write_table(pa.Table.from_pylist(rows), folder / subset / f"{split}-00000-of-00001.parquet")
        files = [{"split": split, "path": f"{subset}/{split}-*"} for split in splits]
        configs.append({"config_name": subset, "data_files": files})
    write_card(folder, configs=configs)
    return folder


def write_card(folder, **fields):
    (folder / "README.md").write_text(f"---\n{json.dumps(fields)}\n---\n")  # JSON is YAML


class Hub(ThreadingHTTPServer):
    """Serves each folder `repositories/OWNER/NAME` as a dataset or a model, to processes that have `environ`.

    A folder `NAME@TAG` beside it is another revision. The files of a dataset in `gated` need `TOKEN`.
    It is also their proxy, so a request for another host ends here, and is an error when the `with` block ends.
    """

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.gated, self.strays = folder / "repositories", set(), []
        url = f"http://127.0.0.1:{self.server_port}"
        proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        self.environ = proxies | {name.upper(): value for name, value in proxies.items()}
        self.environ |= {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        self.environ |= {name: str(folder / name.lower()) for name in ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE")}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        assert not self.strays, f"requests for another host: {self.strays}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        if not self.path.startswith("/"):
            self.server.strays.append(self.path)
            return self._send(403)
        url = urlsplit(self.path)
        if not (match := _FILE.fullmatch(url.path) or _API.fullmatch(url.path)):
            return self._send(404)
        if not (root := self.server.repositories / match["repo"]).is_dir():
            return self._send(401, headers={"X-Error-Code": "RepoNotFound"})  # the hub hides which ones are private
        folders = {"main": root} | {each.name.partition("@")[2]: each for each in root.parent.glob(f"{root.name}@*")}
        folders |= {_commit(each): each for each in folders.values()}
        if not (root := folders.get(unquote(match["revision"] or "main"))):
            return self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        is_locked = match["repo"] in self.server.gated and self.headers.get("Authorization") != f"Bearer {TOKEN}"
        if is_locked and match["route"] == "resolve":
            return self._send(401, headers={"X-Error-Code": "GatedRepo"})
        entries, commit, name = _entries(root), _commit(root), unquote(match["path"] or "")
        described = {name: _describe(name, path) for name, path in entries.items()}
        if name and name not in entries:
            return self._send(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if match["route"] == "resolve":
            headers = {"X-Repo-Commit": commit, "ETag": f'"{described[name]["oid"]}"'}
            return self._send_file(entries[name].read_bytes(), headers)
        if match["route"] == "tree":
            is_recursive = "recursive=true" in url.query.lower()
            below = {each: path for each, path in entries.items() if root / name in path.parents}
            reply = [described[each] for each, path in below.items() if is_recursive or path.parent == root / name]
        elif match["route"] == "paths-info":
            reply = [described[each] for each in form["paths"] if each in described]
        else:
            reply = {"id": match["repo"], "sha": commit}
        self._send(200, json.dumps(reply).encode(), {"Content-Type": "application/json"})

    do_HEAD = do_POST = do_CONNECT = do_GET

    def _send_file(self, content, headers):
        if not (part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self._send(200, content, headers)
        self._send(206, content[int(part[1]) : int(part[2]) + 1], headers)

    def _send(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _entries(root):
    return {path.relative_to(root).as_posix(): path for path in sorted(root.rglob("*"))}


def _commit(root):
    return _sha(json.dumps([_describe(*each) for each in _entries(root).items()]).encode())


def _describe(name, path):
    content = path.read_bytes() if path.is_file() else b""
    return {"type": "file" if path.is_file() else "directory", "path": name, "size": len(content), "oid": _sha(content)}


def _sha(content):
    return hashlib.sha1(content).hexdigest()
