"""Join codes. A code names its fleet, and has a secret for which one Mac gives the token once."""

import base64
import contextlib
import hashlib
import re
import secrets
import ssl
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import tls
from mlx_fleet.cli.node.network import HostPort
from mlx_fleet.cli.node.private_file import write_private
from mlx_fleet.cli.supervisor.peer_client import connection_to, post
from mlx_fleet.cli.supervisor.record_store import RecordStore

# The digit is the version of the code's format.
PREFIX = "fleet1-"
VALID_S = 600
REFUSAL = "This code is wrong, used or expired. Run `mlx-fleet invite` on a Mac of the fleet."


class JoinCode(NamedTuple):
    """The fleet's id, and the secret. Each is 80 bits in base 32."""

    fleet: str
    secret: str

    def __str__(self) -> str:
        return PREFIX + "-".join(re.findall(".{8}", self.fleet + self.secret))

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """None if the text is not meant as a code. A host's name has dots or few hyphens."""
        text = text.strip().lower()
        if not re.fullmatch(PREFIX + r"[^.:-]*(-[^.:-]*)+|" + PREFIX + "[^.:]{24,}", text):
            return None
        letters = text.removeprefix(PREFIX).replace("-", "")
        if not re.fullmatch("[a-z2-7]{32}", letters):
            raise CommandError("This code is mistyped or cut short. Copy the whole line again.")
        return cls(letters[:16], letters[16:])


def issue(fleet: str) -> JoinCode:
    """Make a code. Only its digest is kept, in a file whose age is the code's."""
    secret = base64.b32encode(secrets.token_bytes(10)).decode().lower()
    path = _path(RecordStore(fleet), secret)
    for other in path.parent.glob("*"):
        if _has_expired(other):
            other.unlink(missing_ok=True)
    write_private(path, "1")
    return JoinCode(fleet, secret)


def use_up(store: RecordStore, secret: str) -> bool:
    """Whether this Mac has issued that secret, and it was still valid. It no longer is."""
    with contextlib.suppress(FileNotFoundError):
        has_expired = _has_expired(path := _path(store, secret))
        path.unlink()  # of two callers, only one gets past this
        return not has_expired
    return False


def redeem(code: JoinCode, macs: Iterable[HostPort]) -> tuple[str, HostPort]:
    """Return the token, and the Mac that gave it. Only the code's own fleet sees the secret."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    fault = CommandError(
        "No Mac of this code's fleet was found. Check the code. If this network passes no "
        "multicast, add the address that `mlx-fleet invite` printed."
    )
    for mac in macs:
        try:
            with connection_to(mac, context) as connection:
                assert isinstance(connection.sock, ssl.SSLSocket)
                if tls.fleet_id_in(connection.sock.getpeercert(True) or b"") != code.fleet:
                    fault = CommandError(f"The Mac at {mac} is not of this code's fleet. {REFUSAL}")
                    continue
                token = post(connection, "/redeem", code.secret).decode()
        except CommandError as error:
            fault = error
            continue
        if not token:
            raise CommandError(REFUSAL)
        return token, mac
    raise fault


def _has_expired(path: Path) -> bool:
    return abs(time.time() - path.stat().st_mtime) > VALID_S


def _path(store: RecordStore, secret: str) -> Path:
    return store.folder / "invites" / hashlib.sha256(secret.encode()).hexdigest()
