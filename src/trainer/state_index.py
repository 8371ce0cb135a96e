"""Reading the index of a saved state. torch stores it as a pickle, and a plain pickle can run any code."""

import pickle
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

_RECORDS = {
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


class _RecordsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":
            return PurePosixPath  # where it was written, with no methods that reach a disk
        if name not in _RECORDS.get(module, ()):
            raise pickle.UnpicklingError(f"it would call {module}.{name}, which is no part of an index")
        return super().find_class(module, name)


def read_index(folder: Path) -> Metadata:
    """Raises ValueError unless it lists only tensors, in files of this folder. torch reads those as plain data."""
    if not (path := folder / ".metadata").is_file():
        raise ValueError(f"{folder} holds no saved state")
    try:
        with path.open("rb") as file:
            index: Metadata = _RecordsOnly(file).load()
        if not all(isinstance(each, TensorStorageMetadata) for each in index.state_dict_metadata.values()):
            raise ValueError("it lists more than tensors")
        if any(Path(each.relative_path).name != each.relative_path for each in index.storage_data.values()):
            raise ValueError("it names a file outside its folder")
    except Exception as error:  # a pickle can be wrong in any way
        raise ValueError(f"{path} is refused: {error}") from None
    return index


class SafeReader(FileSystemReader):
    """torch's reader, with the index read by `read_index`."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return read_index(Path(self.path))
