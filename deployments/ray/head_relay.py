"""A TCP relay from a node to its head, which can be cut for good.

A head declares a silent node dead, and ends it on the next contact. A node that has given up its
head is still serving, and so must never hear from that head again. The traffic stays encrypted from
end to end. The relay is a process, because some of Ray's calls hold the interpreter's lock.

Usage: python head_relay.py HOST PORT
It prints its own address. A line on standard input cuts it, and the end of that input ends it.
"""

import asyncio
import contextlib
import sys

CHUNK_BYTES = 1 << 18


class HeadRelay:
    """Copies each connection's bytes to and from the head."""

    def __init__(self, host: str, port: int) -> None:
        self._head = host, port
        self._writers: set[asyncio.StreamWriter] = set()
        self._is_cut = False

    async def run(self) -> None:
        server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        print(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
        # The port stays taken, so that no other program gets Ray's attempts to reconnect.
        while await asyncio.to_thread(sys.stdin.readline):
            self._is_cut = True
            for writer in self._writers:
                writer.transport.abort()

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            if not self._is_cut:
                from_head, to_head = await asyncio.open_connection(*self._head)
                await asyncio.gather(self._copy(reader, to_head), self._copy(from_head, writer))

    async def _copy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.add(writer)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while not self._is_cut and (chunk := await reader.read(CHUNK_BYTES)):
                writer.write(chunk)
                await writer.drain()
        self._writers.discard(writer)


if __name__ == "__main__":
    asyncio.run(HeadRelay(sys.argv[1], int(sys.argv[2])).run())
