"""Loading a function from a user's Python file."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from shared.errors import InputError, describe

_OUR_PACKAGES = ("shared", "orchestrator", "trainer", "inference", "tandem")


def load_callable(spec: str) -> Any:
    """`spec` is "path/to/file.py:name". The file can import its neighbours, but they never shadow a package."""
    file, _, name = spec.rpartition(":")
    path = Path(file)
    if path.suffix != ".py":
        raise InputError(f'{spec!r} should name a file and something in it, as "rewards.py:correct"')
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # Under its own name where that finds it, so that a process which it spawns can import it too.
    found = path.stem.isidentifier() and path.stem != "__main__" and importlib.util.find_spec(path.stem)
    is_found = found and found.origin == file
    module_name = path.stem if is_found else f"tandem_user_{hashlib.sha256(file.encode()).hexdigest()[:12]}"
    if module_name not in sys.modules:
        module_spec = importlib.util.spec_from_file_location(module_name, path)
        assert module_spec and module_spec.loader
        sys.modules[module_name] = importlib.util.module_from_spec(module_spec)
        try:
            module_spec.loader.exec_module(sys.modules[module_name])
        except Exception as error:
            del sys.modules[module_name]
            hidden = [name for name in _OUR_PACKAGES if path.with_stem(name).exists()]
            hint = f"\nTandem's own package hides the {hidden[0]}.py beside it, so rename that." if hidden else ""
            raise InputError(f"{path} failed to load:\n{describe(error)}{hint}") from None
    members = vars(sys.modules[module_name])
    if not callable(members.get(name)):
        own = [key for key, value in members.items() if getattr(value, "__module__", None) == module_name]
        raise InputError(f"{path} has no function {name!r}. It defines: {', '.join(own) or 'nothing'}")
    return members[name]
