"""Receiving weights over the network, into a folder that this machine's engine then loads."""

import asyncio
import hmac
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

import filelock
import msgspec
from aiohttp import web

from shared.config import InferenceConfig
from shared.config.cli import SECRET_VARIABLE
from shared.errors import InputError
from shared.rpc import weight_patches as wire
from shared.runtime.files import partial_of, remove

MAX_THREADS = 8
_PREFIX = "tandem-weights-"


class WeightStore:
    """A folder for each version, named by its digest. None is changed in place, since an engine may have it mapped."""

    def __init__(self, config: InferenceConfig) -> None:
        self._parent = (config.weights_dir or Path(tempfile.gettempdir())).expanduser().resolve()
        self._sign, self._turn = wire.Signer(), asyncio.Lock()

    def add_to(self, app: web.Application) -> None:
        app.router.add_post(wire.ROUTE, self._offer)
        app.router.add_put(wire.ROUTE, self._receive)
        app.cleanup_ctx.append(self._own_folder)

    async def _own_folder(self, app: web.Application) -> AsyncIterator[None]:
        """A server that is killed cannot clear up, so each clears up after those that no longer hold their lock."""
        try:
            self._parent.mkdir(parents=True, exist_ok=True)
            for lock in self._parent.glob(f"{_PREFIX}*/ready"):
                with suppress(OSError), filelock.FileLock(lock.with_name("lock"), blocking=False):
                    shutil.rmtree(lock.parent)
            self._root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=self._parent))
        except OSError as error:
            raise InputError(f"inference.weights_dir: cannot write in {self._parent}: {error.strerror}") from None
        with filelock.FileLock(self._root / "lock"):
            (self._root / "ready").touch()
            yield
            shutil.rmtree(self._root, ignore_errors=True)

    async def _offer(self, http: web.Request) -> web.Response:
        parcel = await self._read_parcel(http)
        has_base = parcel.base is not None and (self._root / parcel.base).is_dir()
        return web.Response(body=msgspec.json.encode(wire.Offer(has_base)))

    async def _receive(self, http: web.Request) -> web.Response:
        parcel = await self._read_parcel(http)
        async with self._turn:
            folder = self._root / parcel.digest
            try:
                await asyncio.to_thread(self._prune, parcel)
                await self._assemble(http, parcel, partial := partial_of(folder))
                await asyncio.to_thread(remove, folder)  # a copy that was there already may be the damaged one
                partial.rename(folder)
            except (ValueError, FileNotFoundError) as error:
                raise web.HTTPConflict(text=str(error)) from None
            except OSError as error:
                raise web.HTTPInsufficientStorage(text=f"{error}. See inference.weights_dir.") from None
        return web.Response(body=msgspec.json.encode(wire.Receipt(str(folder))))

    async def _read_parcel(self, http: web.Request) -> wire.Parcel:
        frame = await _read_frame(http)
        signature = http.headers.get(wire.SIGNATURE_HEADER, "").encode(errors="replace")
        if not hmac.compare_digest(signature, self._sign(frame).encode()):
            raise web.HTTPForbidden(text=f"{SECRET_VARIABLE} differs on the two sides")
        try:
            return msgspec.json.decode(frame, type=wire.Parcel)
        except msgspec.DecodeError as error:
            raise web.HTTPBadRequest(text=str(error)) from None

    def _prune(self, parcel: wire.Parcel) -> None:
        for folder in self._root.iterdir():
            if folder.is_dir() and folder.name not in (parcel.base, *parcel.keep):
                remove(folder)

    async def _assemble(self, http: web.Request, parcel: wire.Parcel, folder: Path) -> None:
        def write(chunk: wire.Chunk, frame: bytes) -> bytes:
            data = wire.apply_patch(chunk.read(self._root / parcel.base), frame) if parcel.base else frame
            with (folder / chunk.file).open("r+b") as file:
                file.seek(chunk.start)
                file.write(data)
            return wire.chunk_digest(data)

        for name in parcel.files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
        writes: list[asyncio.Future[bytes]] = []
        try:
            for chunk in wire.chunks_of(parcel.files):
                writes.append(asyncio.get_running_loop().run_in_executor(None, write, chunk, await _read_frame(http)))
                if len(writes) >= MAX_THREADS:
                    await asyncio.wait([writes[-MAX_THREADS]])
        finally:  # no thread may still write once the next parcel begins
            digests = await asyncio.gather(*writes, return_exceptions=True)
        if failure := next((each for each in digests if isinstance(each, BaseException)), None):
            raise failure
        if wire.folder_digest(parcel.files, (each.result() for each in writes)) != parcel.digest:
            raise ValueError("the weights that arrived have another digest than those that were sent")


async def _read_frame(http: web.Request) -> bytes:
    try:
        if (size := int.from_bytes(await http.content.readexactly(4), "little")) > wire.MAX_FRAME_BYTES:
            raise web.HTTPBadRequest(text=f"a frame has at most {wire.MAX_FRAME_BYTES} bytes, not {size}")
        return await http.content.readexactly(size)
    except asyncio.IncompleteReadError:
        raise web.HTTPBadRequest(text="the body ends too early") from None
