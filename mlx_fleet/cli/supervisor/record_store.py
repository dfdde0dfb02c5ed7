"""This Mac's copy of the fleet's record. The supervisor and the commands edit it under a lock."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node.private_file import locked, write_private
from mlx_fleet.cli.supervisor.record import FleetRecord


class StoredState(BaseModel):
    """The record, and what only this Mac knows about its own part in it."""

    format: Literal[1] = 1
    record: FleetRecord = FleetRecord()
    # The port of the supervisor, and those of the record's addresses that it has had.
    port: int = 0
    own_addresses: list[str] = []
    # The `source` of the config that this Mac last published from a file of its own, and a digest
    # of the host, the ports and the TLS files that it last published.
    published: str = ""
    published_listening: str = ""
    # For each `api_keys_file` that is on this Mac: its keys when it last agreed with the record.
    own_keys_files: dict[str, dict[str, str]] = {}
    # The `api_keys_file` that this Mac's copy stands for, and likewise its keys.
    copied_file: str = ""
    copied_keys: dict[str, str] = {}
    # When the Mac had booted, if `down --all` has stopped its service since.
    stopped_in_boot: float = 0.0

    @property
    def knows_others(self) -> bool:
        """Whether another Mac has been in the fleet, and so may be running."""
        return bool(self.record.addresses.keys() - {*self.own_addresses})


class RecordStore:
    """The folder of one fleet. A Mac that joins another fleet starts with an empty one."""

    def __init__(self, fleet_id: str) -> None:
        self.folder = Path.home() / ".ray/mlx-fleet" / fleet_id
        # For people to edit, where the originals are on another Mac.
        self.config_copy = self.folder / "config/serve_config.yaml"
        self.keys_copy = self.folder / "config/keys.txt"
        self.usage_file = self.folder / "usage.sqlite"
        self._path = self.folder / "record.json"

    def read(self) -> StoredState:
        try:
            return StoredState.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return StoredState()
        except ValidationError:
            raise CommandError(
                f"{self._path} is damaged, or from a later release. Delete it, and run `mlx-fleet "
                "join HOST`, which takes the record from that Mac. `up` would replace its config."
            ) from None

    @contextlib.contextmanager
    def editing(self) -> Iterator[StoredState]:
        with locked(self._path):
            state = self.read()
            before = state.model_copy()
            yield state
            if state != before:
                write_private(self._path, state.model_dump_json())
