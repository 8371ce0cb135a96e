"""One exported folder on its way to the servers, as a patch where a server has the folder before it."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, runtime_checkable

import msgspec

from orchestrator.servers.engine import ServerError
from orchestrator.servers.http import HttpClient
from shared.config.cli import SECRET_VARIABLE
from shared.errors import InputError
from shared.rpc import weight_patches as wire
from shared.runtime.cores import num_cores
from shared.runtime.logs import log

MAX_THREADS = 16


@runtime_checkable
class Receiving(Protocol):
    """An engine that takes weights over the network."""

    async def send_weights(self, upload: "Upload", *, may_patch: bool) -> tuple[Path, int]:
        """Returns where they lie on its machine, and the bytes that were sent."""


class Upload:
    """Making one reads the folder and its base once, for all servers, and so belongs on a thread."""

    digest: str
    _base: str | None

    def __init__(self, folder: Path, base: "Upload | None", keep: list[str], sign: wire.Signer) -> None:
        self.folder, self.files, self._keep, self._sign = folder, wire.files_in(folder), keep, sign
        can_patch = base and base.files == self.files and base.folder != folder and base.folder.exists()
        base_folder, self._base = (base.folder, base.digest) if base and can_patch else (None, None)
        self._patch = tempfile.TemporaryFile(dir=folder.parent) if base_folder else None  # noqa: SIM115

        def compare(chunk: wire.Chunk) -> tuple[bytes, bytes]:
            data = chunk.read(folder)
            return wire.chunk_digest(data), wire.make_patch(chunk.read(base_folder), data) if base_folder else b""

        digests, chunks, num_threads = [], list(wire.chunks_of(self.files)), min(MAX_THREADS, num_cores())
        with ThreadPoolExecutor(num_threads) as threads:
            for start in range(0, len(chunks), 4 * num_threads):  # so that only a few patches are in memory
                for digest, patch in threads.map(compare, chunks[start : start + 4 * num_threads]):
                    digests.append(digest)
                    if self._patch:
                        self._patch.write(wire.framed(patch))
        if self._patch:
            self._patch.flush()
        self.digest = wire.folder_digest(self.files, digests)

    def close(self) -> None:
        if self._patch:
            self._patch.close()

    async def send(self, http: HttpClient, *, may_patch: bool) -> tuple[Path, int]:
        num_bytes = 0

        async def put(base: str | None) -> Path:
            async def body() -> AsyncIterator[bytes]:
                nonlocal num_bytes
                yield first
                async for piece in self._patches() if base else self._whole():
                    num_bytes += len(piece)
                    yield piece

            first, headers = self._opening(base)
            return Path(
                msgspec.json.decode(await http.upload("PUT", wire.ROUTE, body(), headers), type=wire.Receipt).path
            )

        if await self._offer(http) and may_patch:
            try:
                return await put(self._base), num_bytes
            except ServerError as error:
                if error.status != 409:
                    raise
                log.warning(f"Sending the whole model, since a patch did not fit: {error}")
        return await put(None), num_bytes

    async def _offer(self, http: HttpClient) -> bool:
        """Ask whether the server has the base. Asking first also gets any refusal before a large body is sent."""
        try:
            return msgspec.json.decode(
                await http.upload("POST", wire.ROUTE, *self._opening(self._base)), type=wire.Offer
            ).has_base
        except ServerError as error:
            if error.status == 403:
                raise InputError(f"{http.url} refuses the weights: {SECRET_VARIABLE} differs on its side.") from None
            if error.status in (401, 404):
                raise InputError(
                    f"{http.url} takes no weights over the network: start it with the `inference` command, "
                    'and inference.weight_transport = "network".'
                ) from None
            raise

    def _opening(self, base: str | None) -> tuple[bytes, dict[str, str]]:
        parcel = msgspec.json.encode(wire.Parcel(self.files, self.digest, base, self._keep))
        return wire.framed(parcel), {
            wire.SIGNATURE_HEADER: self._sign(parcel),
            "Content-Type": "application/octet-stream",
        }

    async def _patches(self) -> AsyncIterator[bytes]:
        assert self._patch
        for start in range(0, self._patch.tell(), wire.CHUNK_BYTES):
            yield await asyncio.to_thread(os.pread, self._patch.fileno(), wire.CHUNK_BYTES, start)

    async def _whole(self) -> AsyncIterator[bytes]:
        for chunk in wire.chunks_of(self.files):
            yield wire.framed(await asyncio.to_thread(chunk.read, self.folder))
