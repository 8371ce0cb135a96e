"""Finding the image files that a row names."""

import functools
import os
import re
from pathlib import Path
from typing import IO
from urllib.parse import unquote
from zipfile import BadZipFile, ZipFile

from orchestrator.data.hub import download_folders, is_on_hub
from shared.runtime.layout import origin_note

_IN_ARCHIVE = re.compile(r"zip://(?P<member>.+?)::(?P<archive>.+)")  # as `datasets` names a file in a ZIP archive


class ImageFiles:
    """Local data may name any file. A hub dataset is a stranger's, so it may name only what came with it."""

    def __init__(self, data: str) -> None:
        self._allowed = [folder.resolve() for folder in download_folders(data)] if is_on_hub(data) else None
        self._open_archive = functools.lru_cache(8)(ZipFile)  # each opening reads the whole list of members
        if (note := origin_note(Path(data))).is_file():
            self._folder = Path(note.read_text())
        else:
            self._folder = Path(data) if Path(data).is_dir() else Path(data).parent

    def open(self, name: str) -> IO[bytes]:
        """A relative path is from the data's folder. Raises ValueError if there is no such file to read."""
        if not (match := _IN_ARCHIVE.fullmatch(name)):
            return self._find(name).open("rb")
        try:
            return self._open_archive(self._find(match["archive"])).open(match["member"])
        except (KeyError, BadZipFile) as error:
            raise ValueError(f"{match['archive']}: {error}") from None

    def _find(self, name: str) -> Path:
        if name.startswith(("http://", "https://")):
            raise ValueError("Tandem fetches no URLs. Download it, and give its path")
        name = unquote(name.removeprefix("file://")) if name.startswith("file://") else name.strip()
        path = self._folder / os.path.expanduser(name)  # noqa: PTH111, since pathlib raises on an unknown user
        # The hub's cache links each file to a store of its own, so only the folder is resolved.
        if self._allowed is not None and not any(path.parent.resolve().is_relative_to(each) for each in self._allowed):
            raise ValueError(
                "a hub dataset may read no local file. If its images are files of its repository, download that with "
                "`hf download --repo-type dataset --local-dir`, and name the folder as `data`"
            )
        if not path.is_file():
            raise ValueError(f"there is no file {path}")
        return path
