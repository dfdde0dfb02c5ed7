"""Carries pieces of state from one worker to another, over the channel that requests take."""

import asyncio
import dataclasses
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from typing import Any

from ray import serve

from deployments import ray_internals
from deployments.background import raise_if_cancelled
from servicer.protocol.kv_transfer import KVChunk, Prefix

# A larger message would hold up the event loop, and a checkpoint can pass gRPC's limit.
MESSAGE_BYTES = 8 << 20
KEPT_HANDLES = 16


@dataclass(frozen=True, slots=True)
class KVPeerAddress:
    machine: str
    application: str
    deployment: str


def in_messages(kv_chunk: KVChunk) -> Iterator[KVChunk]:
    """The same piece several times, each with its next buffers."""
    buffers, size = list[Any](), 0
    for buffer in kv_chunk.buffers:
        if size >= MESSAGE_BYTES:
            yield dataclasses.replace(kv_chunk, buffers=buffers)
            buffers, size = [], 0
        buffers.append(buffer)
        size += buffer.nbytes
    yield dataclasses.replace(kv_chunk, buffers=buffers)


class Handles:
    def __init__(self) -> None:
        self._open: dict[KVPeerAddress, Any] = {}

    async def of(self, address: KVPeerAddress) -> Any:
        handle = self._open.pop(address, None) or serve.get_deployment_handle(
            address.deployment, address.application, _check_exists=False
        )
        self._open[address] = handle
        if len(self._open) > KEPT_HANDLES:
            await self._open.pop(next(iter(self._open))).shutdown_async()
        return handle


class RemoteKVConnector:
    """The other worker gives nothing unless its fingerprint is the same."""

    def __init__(self, handle: Any, fingerprint: str) -> None:
        self._handle, self._fingerprint = handle, fingerprint

    async def reach(self, prefix: Prefix) -> int:
        return int(sum([length async for length in self._ask("reach", prefix)]))

    async def read(self, prefix: Prefix, place: int) -> KVChunk | None:
        parts = [part async for part in self._ask("lend", prefix, place)]
        buffers = [buffer for part in parts for buffer in part.buffers]
        return dataclasses.replace(parts[0], buffers=buffers) if parts else None

    async def _ask(self, name: str, *arguments: Any) -> AsyncGenerator[Any, None]:
        method = self._handle.options(stream=True, method_name=name)
        response = ray_internals.call(method, self._fingerprint, *arguments)
        try:
            async for item in response:
                yield item
        except asyncio.CancelledError as error:
            raise_if_cancelled(error)
            raise ConnectionError("its process has ended") from None
        finally:
            response.cancel()
