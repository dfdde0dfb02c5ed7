"""The fleet's record: what every Mac keeps on its disk, so that any can become the head.

Two records merge to the same result in any order, so Macs that were apart need no quorum to agree.
"""

import time
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel

DAY_S = 24 * 3600
FORGET_ADDRESS_AFTER_DAYS = 90
KEPT_ADDRESSES = 32

# Where a key is written: in one of these two, or else in the keys file of that path.
IN_CONFIG, IN_ENVIRONMENT = "config", "environment"


class Membership(BaseModel, frozen=True):
    """Whether something is in a set. Each addition and removal counts, so an odd count is in.

    The higher count wins. A Mac that has missed a removal therefore cannot undo it.
    """

    count: int = 0
    # These count apart, so that no renaming outweighs a removal.
    renamings: int = 0
    name: str = ""

    @property
    def is_in(self) -> bool:
        return self.count % 2 == 1


Memberships = dict[str, Membership]


def with_changes(
    members: Memberships, added: Mapping[str, str], removed: Iterable[str] = ()
) -> Memberships:
    """The set after a change. `added` has the name that each of its entries is to have."""
    changed = dict(members)
    for entry in removed:
        if (own := changed.get(entry, Membership())).is_in:
            changed[entry] = Membership(count=own.count + 1)
    for entry, name in added.items():
        own = changed.get(entry, Membership())
        if not own.is_in:
            changed[entry] = Membership(count=own.count + 1, name=name)
        elif own.name != name:
            changed[entry] = Membership(count=own.count, renamings=own.renamings + 1, name=name)
    return changed


def present(members: Memberships) -> dict[str, str]:
    return {entry: own.name for entry, own in members.items() if own.is_in}


class PublishedConfig(BaseModel, frozen=True):
    """A config that `up` or `reload` has applied. The highest version wins."""

    # The time in milliseconds, or one more than the version that it replaced.
    version: int
    author: str
    # A digest of the file and the options that it was read from.
    source: str = ""
    # As `Settings.for_serve` gives it, with digests in place of API keys.
    serve: dict[str, Any]
    # The text of the TLS files that its `http_options` name, by option.
    files: dict[str, str] = {}

    @property
    def args(self) -> dict[str, Any]:
        args: dict[str, Any] = self.serve["applications"][0]["args"]
        return args

    @property
    def keys_file(self) -> str | None:
        path: str | None = self.args.get("api_keys_file")
        return path


class FleetRecord(BaseModel, frozen=True):
    """The config, the keys, the drained Macs, and how to find the other Macs."""

    format: Literal[1] = 1
    config: PublishedConfig | None = None
    # By where they are written, and then by digest.
    keys: dict[str, Memberships] = {}
    drained: Memberships = {}
    # How many clusters the fleet has founded, one after another.
    term: int = 0
    # The day on which a supervisor last answered at each HOST:PORT.
    addresses: dict[str, int] = {}

    def merged(self, other: "FleetRecord") -> "FleetRecord":
        configs = filter(None, (self.config, other.config))
        days = {
            address: max(self.addresses.get(address, 0), other.addresses.get(address, 0))
            for address in self.addresses | other.addresses
        }
        since = max(days.values(), default=0) - FORGET_ADDRESS_AFTER_DAYS
        latest = sorted(days, key=lambda address: (-days[address], address))[:KEPT_ADDRESSES]
        return FleetRecord(
            config=max(configs, key=lambda own: (own.version, own.author), default=None),
            keys={
                origin: _union(self.keys.get(origin, {}), other.keys.get(origin, {}))
                for origin in self.keys | other.keys
            },
            drained=_union(self.drained, other.drained),
            term=max(self.term, other.term),
            addresses={address: days[address] for address in latest if days[address] > since},
        )

    def with_address(self, address: str) -> "FleetRecord":
        return self.merged(FleetRecord(addresses={address: int(time.time() / DAY_S)}))

    def with_keys(self, origin: str, added: Mapping[str, str], removed: Iterable[str] = ()) -> Self:
        changed = with_changes(self.keys.get(origin, {}), added, removed)
        return self.model_copy(update={"keys": {**self.keys, origin: changed}})

    def keys_of(self, origin: str) -> dict[str, str]:
        """The name of each valid key of that origin, by its digest."""
        return present(self.keys.get(origin, {}))


def _union(first: Memberships, second: Memberships) -> Memberships:
    absent = Membership()
    return {
        entry: max(
            first.get(entry, absent),
            second.get(entry, absent),
            key=lambda m: (m.count, m.renamings, m.name),
        )
        for entry in first | second
    }
