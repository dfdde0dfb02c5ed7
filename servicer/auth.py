"""Who may call: loopback, the trusted networks, and holders of a key."""

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from servicer.config import FleetConfig
from servicer.keys import KeyRing, digest
from servicer.protocol.errors import UnauthenticatedError

# With any of these, the address is a proxy's or is whatever the header claims.
FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


@dataclass(frozen=True, slots=True)
class Identity:
    # Stands for the caller's key, or else for its address and what it sent.
    id: str = ""
    # The key's name, if it has one.
    name: str | None = None
    # Callers with the same scope share cached prompts. It is empty for those without a key.
    cache_scope: str = ""

    def cache_salt(self, requested: str = "") -> str:
        """The salt for every cache that a request uses. Its own `cache_salt` narrows the scope."""
        if not (self.cache_scope or requested):
            return ""
        return digest(f"cache salt {self.cache_scope} {requested}")

    @property
    def tenant(self) -> str:
        """Keys of one name share a place in line."""
        return f"#{self.name}" if self.name else self.id

    def may_see(self, caller: str | None) -> bool:
        """Whether it may read and abort a request of the key with that name."""
        return self.name in (None, caller)


# Whoever holds Ray's token.
OPERATOR = Identity()


class AccessRule:
    def __init__(self, config: FleetConfig) -> None:
        self._networks = config.trusted_networks
        self._keys = KeyRing(config)
        self._shares_cache = config.shared_prefix_cache

    def admits(self, *, address: str | None, keys: Sequence[str]) -> bool:
        """Pass no address for one that cannot be believed."""
        return self._trusts(address) or bool(self._accepted(keys))

    def check(self, *, address: str | None, keys: Sequence[str]) -> None:
        if self.admits(address=address, keys=keys):
            return
        if not self._keys.names():
            raise UnauthenticatedError(
                "This caller is not trusted, and the server has no API keys. "
                "Set api_keys or trusted_networks in its configuration."
            )
        raise UnauthenticatedError(
            "The API key is not valid."
            if keys
            else "An API key is needed. Send it as 'authorization: Bearer KEY' or 'x-api-key: KEY'."
        )

    def identify(self, *, address: str | None, keys: Sequence[str]) -> Identity:
        return next(iter(self._accepted(keys)), Identity(digest(repr([address, *keys]))[:16]))

    def _trusts(self, address: str | None) -> bool:
        try:
            caller = ipaddress.ip_address(address or "")
        except ValueError:
            return False
        caller = getattr(caller, "ipv4_mapped", None) or caller
        return caller.is_loopback or any(caller in network for network in self._networks)

    def _accepted(self, keys: Sequence[str]) -> list[Identity]:
        # Only digests are compared, so the time taken reveals nothing of a key.
        names = self._keys.names()
        return [
            Identity(own[:16], names[own] or None, cache_scope="" if self._shares_cache else own)
            for own in map(digest, keys)
            if own in names
        ]


def presented_keys(headers: Mapping[str, str]) -> list[str]:
    """Claude Code may send both headers, with this server's key in only one."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    bearer = credentials.strip() if scheme.lower() == "bearer" else None
    return [key for key in (bearer, headers.get("x-api-key")) if key]
