"""The files that a release must keep in step with pyproject.toml."""

import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT, CONSTRAINTS = PYPROJECT["project"], (ROOT / "constraints.txt").read_text()
PINS = [line for line in CONSTRAINTS.splitlines() if not line.startswith("#")]


def test_the_changelog_has_this_version_as_its_newest():
    assert re.findall(r"^## (\d\S*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == PROJECT["version"]


def test_the_constraints_are_exact_versions_with_no_address_or_path():
    assert "/" not in CONSTRAINTS
    assert not [line for line in PINS if not re.fullmatch(r"[\w.-]+==[\w.]+( ; .+)?", line)]


def test_the_constraints_pin_each_dependency_within_its_range():
    """uv.lock is no reference, since each checkout makes its own from the newest versions."""
    lists = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
    lists += PYPROJECT["dependency-groups"].values()
    pins = [line.partition(" ;")[0].split("==") for line in PINS]
    for wanted in (Requirement(each) for listed in lists for each in listed if isinstance(each, str)):
        if wanted.name != PROJECT["name"]:
            versions = [version for name, version in pins if name == canonicalize_name(wanted.name)]
            assert versions and all(each in wanted.specifier for each in versions), f"{wanted}: see constraints.txt"
