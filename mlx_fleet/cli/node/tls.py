"""Mutual TLS between nodes, with a certificate authority that is derived from Ray's token.

Whoever holds the token can sign a certificate, so there is no second secret to hand out. The files
are written again at each start, and nothing is lost with them.
"""

import base64
import functools
import hashlib
import ipaddress
import shlex
import ssl
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from mlx_fleet.cli.node.network import LOOPBACK, local_addresses
from mlx_fleet.cli.node.private_file import write_private

# Every certificate has this name, so that a caller can verify a head at any of its addresses.
SERVER_NAME = "node.mlx-fleet.invalid"
_NODE = x509.Name.from_rfc4514_string("CN=mlx-fleet node")
# A certificate is valid for as long as the token is, whatever a Mac's clock says.
_VALID_FROM = datetime(2000, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(2200, 1, 1, tzinfo=UTC)


@dataclass(frozen=True, slots=True)
class Credentials:
    """One process's certificates and private key, in PEM."""

    authority: str
    key: str
    certificate: str


def credentials(token: str, addresses: Iterable[str] = ()) -> Credentials:
    """Derive the certificate authority from the token, and sign a certificate for `addresses`."""
    authority_key, node_key = _derive_keys(token)
    # Each cluster's authority has its own name, so that another cluster's certificate fails as
    # unknown and not as corrupt.
    fingerprint = x509.SubjectKeyIdentifier.from_public_key(authority_key.public_key()).digest
    issuer = x509.Name.from_rfc4514_string(f"CN=mlx-fleet CA {fingerprint.hex()}")
    names: list[x509.GeneralName] = [x509.DNSName(SERVER_NAME), x509.DNSName("localhost")]
    names += map(_subject_name, addresses)

    def sign(
        subject: x509.Name, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType
    ) -> str:
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), 1, _VALID_FROM, _VALID_UNTIL
        )
        signed = builder.add_extension(extension, critical=True).sign(
            authority_key, hashes.SHA256()
        )
        return signed.public_bytes(serialization.Encoding.PEM).decode()

    return Credentials(
        authority=sign(issuer, authority_key, x509.BasicConstraints(ca=True, path_length=0)),
        key=node_key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        ).decode(),
        certificate=sign(_NODE, node_key, x509.SubjectAlternativeName(names)),
    )


def fleet_id(token: str) -> str:
    """A public name for the fleet of this token: a digest of the key in its nodes' certificates."""
    return _id_of(_derive_keys(token)[1].public_key())


def fleet_id_in(certificate: bytes) -> str:
    """The `fleet_id` of whoever has shown this certificate, in DER."""
    return _id_of(x509.load_der_x509_certificate(certificate).public_key())


def ssl_context(token: str, *, is_server: bool) -> ssl.SSLContext:
    """A context that trusts only holders of the token. A server also takes anonymous callers."""
    own = credentials(token)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, False
    context.verify_mode = ssl.CERT_OPTIONAL if is_server else ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=own.authority)
    with tempfile.NamedTemporaryFile("w") as file:
        print(own.key + own.certificate, file=file, flush=True)
        context.load_cert_chain(file.name)
    return context


def _id_of(key: CertificatePublicKeyTypes) -> str:
    encoded = key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return base64.b32encode(hashlib.sha256(encoded).digest()[:10]).decode().lower()


def tls_folder() -> Path:
    """The folder for certificates and keys.

    It is not a temporary folder, which macOS may empty while Ray still starts processes.
    """
    return Path.home() / ".ray/mlx-fleet-tls"


def tls_environment(token: str, addresses: Iterable[str]) -> dict[str, str]:
    """Write the files for a process that listens on `addresses`, and return Ray's variables."""
    addresses = sorted({*addresses, *local_addresses(), LOOPBACK, "::1"})
    node_credentials = credentials(token, addresses)
    # Running processes keep their files when another starts with a new token or address.
    folder = (
        tls_folder()
        / hashlib.sha256(repr([node_credentials.key, addresses]).encode()).hexdigest()[:16]
    )
    files = {
        "RAY_TLS_CA_CERT": (folder / "ca.crt", node_credentials.authority),
        "RAY_TLS_SERVER_KEY": (folder / "node.key", node_credentials.key),
        "RAY_TLS_SERVER_CERT": (folder / "node.crt", node_credentials.certificate),
    }
    for path, text in files.values():
        write_private(path, text)
    return {"RAY_USE_TLS": "1", **{name: str(path) for name, (path, _) in files.items()}}


def write_shell_script(variables: dict[str, str]) -> None:
    """Write the script that a user sources before running Ray's own commands on this node."""
    lines = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
    write_private(tls_folder() / "env", "".join(lines))


@functools.cache
def _derive_keys(token: str) -> tuple[ec.EllipticCurvePrivateKey, ec.EllipticCurvePrivateKey]:
    """The authority's key and the nodes' key.

    Anyone can fetch a node's certificate and test guesses at a hand-made token against it. scrypt
    makes each guess slow.
    """
    seed = Scrypt(b"mlx-fleet TLS 1", length=96, n=2**15, r=8, p=1).derive(token.encode())
    curve = ec.SECP256R1()
    authority, node = (
        ec.derive_private_key(int.from_bytes(half) % (curve.group_order - 1) + 1, curve)
        for half in (seed[:48], seed[48:])
    )
    return authority, node


def _subject_name(address: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(address))
    except ValueError:
        return x509.DNSName(address.encode("idna").decode())
