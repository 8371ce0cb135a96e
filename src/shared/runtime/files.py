"""Writing files so that a crash leaves the old content or the new, never a part."""

import fcntl
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL, REPLACED = ".partial", ".replaced"


@contextmanager
def publishing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path to write a file or folder at, and rename it to `path` if all goes well."""
    partial = partial_of(path)
    try:
        yield partial
        publish(partial, path, durable=durable)
    except BaseException:
        remove(partial)
        raise


def partial_of(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL)
    remove(partial)
    return partial


def publish(partial: Path, path: Path, *, durable: bool = True) -> None:
    if durable:
        for entry in (*partial.rglob("*"), partial):
            sync(entry)
    replaced = path.with_name(path.name + REPLACED)
    if path.is_dir():  # a rename cannot replace a folder, so `recover` covers the moment between the two
        path.rename(replaced)
    partial.replace(path)
    if durable:
        sync(path.parent)
    discard(replaced)


def discard(path: Path) -> None:
    """Remove a published folder without ever leaving half of it under its own name."""
    if path.exists():
        remove(path.rename(partial_of(path)))


def take_if_unused(spare: Path, path: Path) -> None:
    """Move the file `spare` to `path`, to be written over, if it exists and nothing else can still read it.

    Its pages are then in memory already, which makes writing several times as fast. Linux grants a write lease only
    on a file that no process has open or mapped.
    """
    if sys.platform != "linux":
        return
    try:
        with spare.rename(path).open("r+b") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # the default signal for a broken lease is fatal
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        is_unused = path.stat().st_nlink == 1
    except OSError:
        is_unused = False
    if not is_unused:
        path.unlink(missing_ok=True)


def recover(folder: Path) -> None:
    """Clear up after writers that were killed."""
    for path in list(folder.glob(f"*{REPLACED}")):
        if not path.with_suffix("").exists():
            path.rename(path.with_suffix(""))
        remove(path)
    for path in list(folder.glob(f"*{PARTIAL}")):
        remove(path)


def copy_linked(folder: Path) -> None:
    """Replace each link to a folder, directly in this one, by a copy of what it leads to."""
    for link in [path for path in folder.iterdir() if path.is_symlink()]:
        shutil.copytree(link, partial := partial_of(link), copy_function=shutil.copyfile)
        link.unlink()
        partial.rename(link)


def write_text(path: Path, text: str) -> None:
    with publishing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
