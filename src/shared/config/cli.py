"""From a command line to a Config. Flags beat files, later files beat earlier ones, files beat variables."""

import copy
import importlib.metadata
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli
import tomli_w
from pydantic import ValidationError

from shared.config import Config
from shared.config.env import reward_tables
from shared.config.keys import FIELDS, explain, help_lines
from shared.errors import InputError

CONFIG_VARIABLE = "_TANDEM_CONFIG"  # how a parent hands its resolved config to a child
SECRET_VARIABLE = "TANDEM_SECRET"
API_KEY_VARIABLE = "TANDEM_API_KEY"

_OPTIONAL_TABLES = ("model.lora", "buffer.pools", "trainer.simulate", "log.wandb")
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|gz)$", re.IGNORECASE)

USAGE = """\
usage: {program} @ config.toml [@ more.toml ...] [--dotted.key VALUE ...] [--dry-run]

{summary}

Flags beat files, later files beat earlier ones, and files beat TANDEM_A__B variables.
--dry-run checks the config and prints it. N is a table's place in its list, from 0.
"""


def read_config(program: str, summary: str, args: list[str] | None = None) -> Config:
    """The config of this process. Exits after `--help` and `--dry-run`."""
    args = sys.argv[1:] if args is None else args
    if inherited := os.environ.pop(CONFIG_VARIABLE, None):
        return Config.model_validate_json(inherited)
    if "--help" in args or "-h" in args:
        print(USAGE.format(program=program, summary=summary), *help_lines(), sep="\n")
        raise SystemExit(0)
    if "--version" in args:
        print(version_line())
        raise SystemExit(0)
    config = parse([arg for arg in args if arg not in ("--dry-run", "--dry_run")], os.environ)
    if "--dry-run" in args or "--dry_run" in args:
        print(to_toml(config), end="")
        raise SystemExit(0)
    return config


def version_line() -> str:
    return f"Tandem {importlib.metadata.version('tandem-rl')}"


def parse(args: list[str], environ: Mapping[str, str]) -> Config:
    files, flags = _split(args)
    return _resolve([_read_file(file) for file in files], flags, environ)


def parse_tree(source: Path | dict[str, Any], environ: Mapping[str, str]) -> Config:
    """From one file, or from its tables."""
    return _resolve([_read_file(source) if isinstance(source, Path) else copy.deepcopy(source)], [], environ)


def _resolve(layers: list[dict[str, Any]], flags: list[tuple[str, str]], environ: Mapping[str, str]) -> Config:
    tree: dict[str, Any] = {}
    for name, text in environ.items():
        key = name.removeprefix("TANDEM_").lower().replace("__", ".")
        if name.startswith("TANDEM_") and ("." in key or key in Config.model_fields):
            _assign(tree, key, text)
    for layer in layers:
        _merge(tree, layer)
    for key, text in flags:
        _assign(tree, key, text)
    _anchor_paths(tree, Path.cwd())
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise InputError("\n".join(dict.fromkeys(explain(detail) for detail in error.errors()))) from None


def to_toml(config: Config) -> str:
    return tomli_w.dumps(config.model_dump(mode="json", exclude_none=True))


def _split(args: list[str]) -> tuple[list[Path], list[tuple[str, str]]]:
    files, flags, rest = [], [], list(args)
    while rest:
        arg = rest.pop(0)
        if arg.startswith("@") and (arg[1:] or rest):
            files.append(Path(arg[1:] or rest.pop(0)).expanduser())
        elif arg.startswith("--"):
            key, equals, text = arg[2:].partition("=")
            key = key.replace("-", "_")
            if not equals and rest and not rest[0].startswith(("--", "@")):
                text = rest.pop(0)
            elif not equals:
                if key in FIELDS and FIELDS[key].annotation not in (bool, bool | None):
                    raise InputError(f"{key}: the flag {arg} needs a value")
                text = "true"
            flags.append((key, text))
        else:
            raise InputError(f"unexpected argument {arg!r}: name a config as `@ config.toml`, or see --help")
    return files, flags


def _read_file(path: Path) -> dict[str, Any]:
    try:
        tree = tomli.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomli.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    _anchor_paths(tree, path.absolute().parent)
    return tree


def _merge(tree: dict[str, Any], later: dict[str, Any]) -> None:
    for key, value in later.items():
        if isinstance(value, dict) and isinstance(tree.get(key), dict):
            _merge(tree[key], value)
        else:
            tree[key] = value


def _assign(tree: dict[str, Any], key: str, text: str) -> None:
    """Set one dotted key. Scalars stay text, for pydantic to convert to the key's own type."""
    value: Any = text
    is_text = key.rpartition(".")[2] in ("prompt_template", "system_prompt", "pattern")
    if not is_text and (text.startswith(("[", "{")) or ".overrides." in key or "args." in key):
        try:
            value = tomli.loads(f"value = {text}")["value"]
        except tomli.TOMLDecodeError as error:
            if text.startswith(("[", "{")):
                raise InputError(f"{key}: {text} is not a TOML list or table: {error}") from None
    *parents, leaf = key.split(".")
    node: Any = tree
    for part, child in zip(parents, [*parents, leaf][1:], strict=True):
        if isinstance(node, dict):
            if part == "reward" and child.isdecimal():
                node[part] = reward_tables(node.get(part, []))
            node = node.setdefault(part, [] if child.isdecimal() else {})
        elif isinstance(node, list) and part.isdecimal() and int(part) <= len(node):
            if int(part) == len(node):
                node.append({})
            node = node[int(part)]
        else:
            node = None
    if not isinstance(node, dict):
        raise InputError(f"{key}: there is no such table. A table in a list goes by its place, as in --env.0.data")
    if key in _OPTIONAL_TABLES and text.lower() in ("true", "false"):
        value = (node.get(leaf) or {}) if text.lower() == "true" else None
    node[leaf] = value


def _anchor_paths(tree: dict[str, Any], folder: Path) -> None:
    """Make paths to the model, data and code absolute. A name that is no path stays as it is."""

    def anchor(table: Any, key: Any, *, suffix_is_path: bool = True) -> None:
        text = table[key] if isinstance(table, list) else _at(table, key)
        if isinstance(text, str) and text:
            name, colon, function = text.rpartition(":") if ".py:" in text else (text, "", "")
            path = folder / Path(name).expanduser()
            is_path = key in ("name", "data") and path.exists()  # a folder named `math` does not hide the reward
            is_hub_id = key == "data" and re.fullmatch(r"[\w-]+/[\w.-]+", name) and not _DATA_FILE.search(name)
            if is_path or name.startswith((".", "~")) or (suffix_is_path and path.suffix and not is_hub_id):
                table[key] = f"{path.resolve()}{colon}{function}"

    anchor(tree.get("model"), "name", suffix_is_path=False)
    anchor(tree.get("advantage"), "function")
    anchor(_at(tree.get("trainer"), "loss"), "function")
    for env in (*_listed(tree, "env"), *_listed(tree.get("eval"), "env")):
        anchor(env, "data")
        anchor(env, "environment")
        for index in range(len(_listed(env, "tools"))):
            anchor(env["tools"], index)
        if _at(env, "reward"):
            env["reward"] = reward_tables(env["reward"])
        for reward in _listed(env, "reward"):
            anchor(reward, "function")


def _at(table: Any, key: str) -> Any:
    """The tree is not checked yet, so anything may stand where a table should."""
    return table.get(key) if isinstance(table, dict) else None


def _listed(table: Any, key: str) -> list[Any]:
    return value if isinstance(value := _at(table, key), list) else []
