"""Calls to another Mac's supervisor: JSON over mutual TLS."""

import contextlib
import functools
import http.client
import secrets
import ssl
from collections.abc import Iterator

from pydantic import BaseModel, ValidationError

from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import tls
from mlx_fleet.cli.node.head import TokenError
from mlx_fleet.cli.node.network import HostPort, UnreachableError
from mlx_fleet.cli.supervisor.record import FleetRecord
from mlx_fleet.cli.supervisor.state import ClusterInfo, PeerState

TIMEOUT_S = 3
MAX_MESSAGE_BYTES = 8 << 20


class PeerMessage(BaseModel):
    """A supervisor's state and its record. Each side of an exchange sends one."""

    state: PeerState
    record: FleetRecord
    # For a command that asks: the cluster of its newest node, and the Macs that it reaches.
    cluster: ClusterInfo | None = None
    reached: tuple[PeerState, ...] = ()


def exchange(peer: HostPort, token: str, own: PeerMessage | None = None) -> PeerMessage:
    """Ask a supervisor for its message. A supervisor also gives its `own`."""
    try:
        return PeerMessage.model_validate_json(
            call(peer, token, "/exchange", own.model_dump_json() if own else "")
        )
    except ValidationError:
        raise CommandError(
            f"{peer} runs a release of mlx-fleet that this one cannot read."
        ) from None


def call(peer: HostPort, token: str, path: str, body: str = "") -> bytes:
    """The token itself is never sent. Each side proves by its certificate that it has it."""
    with connection_to(peer, _context(token)) as connection:
        return post(connection, path, body)


@contextlib.contextmanager
def connection_to(peer: HostPort, context: ssl.SSLContext) -> Iterator[http.client.HTTPSConnection]:
    connection = http.client.HTTPSConnection(
        peer.host, peer.port, timeout=TIMEOUT_S, context=context
    )
    try:
        connection.connect()
        yield connection
    except ssl.SSLCertVerificationError:
        raise TokenError(
            f"The Mac at {peer} refuses the token. Its own is in ~/.ray/auth_token there."
        ) from None
    except (OSError, http.client.HTTPException):
        raise UnreachableError(
            f"{peer} does not answer as mlx-fleet. Use the address that `mlx-fleet up` printed. "
            "A Mac that runs 0.2.0 or earlier must be upgraded first."
        ) from None
    finally:
        connection.close()


def post(connection: http.client.HTTPSConnection, path: str, body: str) -> bytes:
    """The body of the answer, which is empty for a refusal."""
    connection.request("POST", path, body.encode())
    with connection.getresponse() as response:
        return response.read(MAX_MESSAGE_BYTES) if response.status == 200 else b""


@functools.cache
def _context(token: str) -> ssl.SSLContext:
    # Anyone could derive the certificate authority of an empty token.
    return tls.ssl_context(token or secrets.token_hex(), is_server=False)
