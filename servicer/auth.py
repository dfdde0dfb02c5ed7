"""Access control: loopback, the trusted networks and holders of an API key may call."""

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from servicer.config import CallerConfig, FleetConfig
from servicer.keys import KeyRing, KeySource, digest
from servicer.protocol.backend import Priority
from servicer.protocol.errors import UnauthenticatedError, UnavailableError

# With any of these headers, the peer address is a proxy's, or is whatever the header claims.
FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_NO_LIMITS = CallerConfig()


@dataclass(frozen=True, slots=True)
class Identity:
    """A caller's identity: its tenant, its cache scope, its limits and what it sees."""

    # A digest of the caller's key. Without a valid key, a digest of its address and the keys that
    # it sent.
    id: str = ""
    # The name of the caller's key, if the key has one.
    name: str | None = None
    # Callers with the same scope share the prefix cache. The scope is empty for a caller without a
    # key, and for all callers when `shared_prefix_cache` is on.
    cache_scope: str = ""
    # From the config's `callers`. None is no limit.
    priority: Priority = "interactive"
    models: frozenset[str] | None = None
    max_requests: int | None = None

    def cache_salt(self, requested: str = "") -> str:
        """The salt for every cache that a request uses.

        `requested` is the request's `cache_salt` field, which narrows the caller's scope.
        """
        if not (self.cache_scope or requested):
            return ""
        return digest(f"cache salt {self.cache_scope} {requested}")

    @property
    def tenant(self) -> str:
        """The unit of fair queueing. Keys with the same name are one tenant."""
        return f"#{self.name}" if self.name else self.id

    def may_use(self, model: str) -> bool:
        """Whether the served model of that name exists, as far as this caller can tell."""
        return self.models is None or model in self.models

    def may_see(self, caller: str | None) -> bool:
        """Whether this identity may read and abort a request made with the key named `caller`.

        An identity without a name may see every request.
        """
        return self.name in (None, caller)


# The identity of whoever holds Ray's token.
OPERATOR = Identity()


class AccessRule:
    """Authenticates a caller by its address or its API keys, under one config."""

    def __init__(self, config: FleetConfig, keys: KeySource | None = None) -> None:
        self._networks = config.trusted_networks
        self.keys = keys or KeyRing(config)
        self._shares_cache = config.shared_prefix_cache
        self._callers = config.callers

    def admits(self, *, address: str | None, keys: Sequence[str]) -> bool:
        """Whether the caller has access. Pass None for an address that could be forged."""
        if self._trusts(address):
            return True
        return self.keys.is_current and bool(self._identities_of_valid_keys(keys))

    def check(self, *, address: str | None, keys: Sequence[str]) -> None:
        """Raise unless the caller has access."""
        if self.admits(address=address, keys=keys):
            return
        if keys and not self.keys.is_current:
            raise UnavailableError("This Mac is asking the others which keys are valid. Try again.")
        if not self.keys.names():
            raise UnauthenticatedError(
                "This caller is not trusted, and the server has no API keys. "
                "Set api_keys or trusted_networks in its configuration.",
                "api_keys",
            )
        raise UnauthenticatedError(
            "The API key is not valid. It may have been revoked."
            if keys
            else "An API key is needed. Send it as 'authorization: Bearer KEY' or 'x-api-key: KEY'."
        )

    def identify(self, *, address: str | None, keys: Sequence[str]) -> Identity:
        """The identity of the first valid key, or else an anonymous identity."""
        return next(
            iter(self._identities_of_valid_keys(keys)),
            Identity(digest(repr([address, *keys]))[:16]),
        )

    def _trusts(self, address: str | None) -> bool:
        try:
            caller = ipaddress.ip_address(address or "")
        except ValueError:
            return False
        caller = getattr(caller, "ipv4_mapped", None) or caller
        return caller.is_loopback or any(caller in network for network in self._networks)

    def _identities_of_valid_keys(self, keys: Sequence[str]) -> list[Identity]:
        # Only digests are compared, so the time taken reveals nothing of a key.
        names = self.keys.names()
        return [self._identity(own, names[own]) for own in map(digest, keys) if own in names]

    def _identity(self, key_digest: str, name: str) -> Identity:
        limits = self._callers.get(name, _NO_LIMITS)
        return Identity(
            key_digest[:16],
            name or None,
            cache_scope="" if self._shares_cache else key_digest,
            priority=limits.priority,
            models=None if limits.models is None else frozenset(limits.models),
            max_requests=limits.max_requests,
        )


def presented_keys(headers: Mapping[str, str]) -> list[str]:
    """The API keys in a request's headers.

    Claude Code may send both headers, with this server's key in only one.
    """
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    bearer = credentials.strip() if scheme.lower() == "bearer" else None
    return [key for key in (bearer, headers.get("x-api-key")) if key]
