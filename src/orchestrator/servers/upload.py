"""One version on its way to the servers' stores. Each store gets only what it lacks."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import msgspec
from msgspec.structs import replace

from orchestrator.servers.engine import ServerError
from orchestrator.servers.weight_version import WeightVersion
from shared.config.cli import SECRET_VARIABLE
from shared.errors import InputError
from shared.rpc import weight_parcels as wire
from shared.runtime.logs import log

if TYPE_CHECKING:  # the servers start first, and do not wait for the import of `openai`
    from orchestrator.servers.http import HttpClient

NO_ROOM, NEIGHBOURS_SECONDS = 507, 2.0
_HEADERS = {"Content-Type": "application/octet-stream"}


@runtime_checkable
class Receiving(Protocol):
    """An engine that takes weights over the network."""

    async def send_weights(self, upload: "Upload", *, is_joining: bool) -> tuple[Path, int]:
        """Returns where they lie on its machine, and the bytes that were sent."""


@dataclass
class Sender:
    """What the uploads of one run share."""

    in_use: Callable[[], list[str]]  # the versions that no store may remove or write over just now
    name: str = field(default_factory=lambda: secrets.token_hex(32))
    sign: wire.Signer = field(default_factory=wire.Signer)
    turns: defaultdict[bytes, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))  # by store
    has_delivered: bool = False


@dataclass
class Upload:
    """The servers of one store take turns, so the first brings the weights and the others find them there."""

    version: WeightVersion
    sender: Sender

    async def send(self, http: "HttpClient", *, is_joining: bool) -> tuple[Path, int]:
        """For a server that joins, the store checks a copy that it has already, too."""
        turn = self.sender.turns[await self._ask(http, "GET")]

        async def in_turn() -> tuple[Path, int]:
            async with turn:
                return await self._send(http, is_joining=is_joining)

        try:
            try:
                sent = await in_turn()
            except ServerError as error:
                if error.status != NO_ROOM:
                    raise
                # An earlier run's copy goes only when the last server of that machine has heard from this run.
                await asyncio.sleep(NEIGHBOURS_SECONDS)
                sent = await in_turn()
        except ServerError as error:
            if error.status == NO_ROOM and not self.sender.has_delivered:  # later on, room may yet be made
                raise InputError(str(error)) from None
            raise
        self.sender.has_delivered = True
        return sent

    async def _send(self, http: "HttpClient", *, is_joining: bool) -> tuple[Path, int]:
        version, num_bytes = self.version, 0
        parcel = wire.Parcel(self.sender.name, version.files, self.sender.in_use(), version.bases)

        async def put(parcel: wire.Parcel, held: Container[int] = ()) -> tuple[Path, int]:
            def frame_of(batch: list[wire.Place], number: int) -> bytes:
                base, nothing = next(iter(parcel.bases), None), wire.Content(None, [])
                contents = [nothing if each.number in held else version.content(each, base) for each in batch]
                payload = msgspec.msgpack.encode(contents)
                return wire.framed(payload, self.sender.sign(payload, signature, number))

            async def body() -> AsyncIterator[bytes]:
                nonlocal num_bytes
                yield first
                for number, batch in enumerate(wire.batches_of(version.files), 1):
                    frame = await asyncio.to_thread(frame_of, batch, number)
                    num_bytes += len(frame)
                    yield frame

            first, signature = self._opening(parcel)
            receipt = msgspec.json.decode(await http.upload("PUT", wire.ROUTE, body(), _HEADERS), type=wire.Receipt)
            return Path(receipt.path), num_bytes

        offer = await self._offer(http, parcel)
        if offer.path and not is_joining:
            return Path(offer.path), 0
        if offer.base:
            try:
                return await put(replace(parcel, bases=[offer.base]))
            except ServerError as error:
                if error.status != 409:
                    raise
                log.warning(f"Sending the whole model, since a patch did not fit: {error}")
        parcel = replace(parcel, bases=[], headers=await asyncio.to_thread(version.headers))
        offer = await self._offer(http, parcel)
        return (Path(offer.path), num_bytes) if offer.path else await put(parcel, set(offer.held))

    async def _offer(self, http: "HttpClient", parcel: wire.Parcel) -> wire.Offer:
        """Asking first also gets any refusal before a large body is sent."""
        return msgspec.json.decode(await self._ask(http, "POST", self._opening(parcel)[0]), type=wire.Offer)

    async def _ask(self, http: "HttpClient", method: str, body: bytes | None = None) -> bytes:
        try:
            return await http.upload(method, wire.ROUTE, body, _HEADERS)
        except ServerError as error:
            if error.status == 403:
                raise InputError(f"{http.url} refuses the weights: {SECRET_VARIABLE} differs on its side.") from None
            if error.status in (401, 404, 405):
                raise InputError(
                    f"{http.url} takes no weights over the network: start it with this version's `inference` command, "
                    'and inference.weight_transport = "network".'
                ) from None
            raise

    def _opening(self, parcel: wire.Parcel) -> tuple[bytes, bytes]:
        signature = self.sender.sign(payload := msgspec.json.encode(parcel))
        return wire.framed(payload, signature), signature
