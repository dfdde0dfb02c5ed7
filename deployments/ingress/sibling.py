"""The link between a Mac's old and new ingress, which are in different clusters.

It is a Unix socket in the node's folder, which only its owner can enter.
"""

import asyncio
import contextlib
import logging
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path

from deployments import timeouts
from deployments.supervision import SOCKET_NAME
from servicer.serving.admission import QueueEntry
from servicer.serving.peers import Answer, Peers, Question

logger = logging.getLogger(__name__)


async def answer_siblings(peers: Peers, folder: Path) -> asyncio.Server:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            try:
                writer.write(pickle.dumps(peers.answer(pickle.loads(await reader.read()))))
                await writer.drain()
            except Exception as error:  # it may be of another release
                logger.warning("The other ingress of this Mac got no answer: %r", error)

    return await asyncio.start_unix_server(answer, folder / SOCKET_NAME)


class SiblingLink:
    """The PeerLink to the ingress of the node in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self._path = folder / SOCKET_NAME

    @property
    def queues(self) -> Mapping[str, Sequence[QueueEntry]]:
        return {}  # its requests run on other workers

    async def ask(self, question: Question[Answer]) -> Answer | None:
        with contextlib.suppress(Exception):  # it has not started, has ended, or has logged why
            async with asyncio.timeout(timeouts.HEARTBEAT_TIMEOUT_S):
                reader, writer = await asyncio.open_unix_connection(self._path)
                with contextlib.closing(writer):
                    writer.write(pickle.dumps(question))
                    writer.write_eof()
                    answer: Answer | None = pickle.loads(await reader.read())
                    return answer
        return None
