"""`mlx-fleet keys`: edits the keys file, which a running fleet rereads by itself."""

import secrets
from pathlib import Path
from typing import Annotated

import typer

from mlx_fleet.cli.commands.reload import running_settings
from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import tls, token_file
from mlx_fleet.cli.node.connection import say
from mlx_fleet.cli.node.launch import Launch
from mlx_fleet.cli.node.private_file import locked, write_private
from mlx_fleet.cli.supervisor.keys_sync import keys_file_here, valid_keys
from mlx_fleet.cli.supervisor.record_store import RecordStore
from servicer.keys import (
    HASHED,
    KEYS_VARIABLE,
    NAME_CHARACTERS,
    fixed_keys,
    hashed,
    read_line,
    read_lines,
)

app = typer.Typer(help="Add, list and revoke API keys.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="Whose key it is. Records and metrics show this.")]
Config = Annotated[
    Path | None,
    typer.Option(help="A config file. Default: the one that `up` read, or ./serve_config.yaml."),
]


@app.command()
def add(name: Name, config: Config = None) -> None:
    """Make an API key and show it once. The keys file stores only its digest."""
    if not name or read_line(f"key # {name}")[1] != name:
        raise CommandError(
            f"A name is up to {NAME_CHARACTERS} printable characters, with single spaces between "
            "its words."
        )
    path = _keys_file(config)
    key = f"mlxf-{secrets.token_urlsafe(24)}"
    with locked(path):
        lines = _read(path)
        if name in _names(lines):
            raise CommandError(
                f"{name} has a key already. Revoke that first, or choose another name."
            )
        _write(path, [*lines, f"{hashed(key)}  # {name}"])
    typer.echo(f"Added a key for {name} to {path}. It is shown only now:", err=True)
    typer.echo(key)


@app.command("list")
def list_keys(config: Config = None) -> None:
    """List the names in the keys file. The keys themselves are never shown."""
    path = _keys_file(config)
    names = _names(_read(path))
    for name in dict.fromkeys(filter(None, names)):
        say(name)
    if unnamed := names.count(""):
        say(f"({unnamed} with no name. To give one, write `KEY  # name` in {path}.)")
    if not names:
        say(f"{path} has no keys. Make one with `mlx-fleet keys add NAME`.")


@app.command()
def revoke(name: Name, config: Config = None) -> None:
    """Remove every key with this name. The keys stop working within seconds."""
    path = _keys_file(config)
    with locked(path):
        lines = _read(path)
        if not name or name not in _names(lines):
            raise CommandError(f"{path} has no key of that name. See `mlx-fleet keys list`.")
        revoked = {
            hashed(key) for key, key_name in map(read_line, lines) if key and key_name == name
        }
        _write(path, [line for line in lines if hashed(read_line(line)[0]) not in revoked])
    fleet = running_settings(config, Launch.find())[0].fleet
    if revoked & set(map(hashed, fixed_keys(fleet))):
        raise CommandError(
            f"The key of {name} is out of {path}, but it still works: "
            f"api_keys or {KEYS_VARIABLE} has it too. Remove it there."
        )
    if _is_still_replicated(path, revoked):
        raise CommandError(
            f"The key of {name} is out of {path}, but the fleet is not reading that file now. Any "
            "Mac of it that runs still admits the key. Revoke it there too."
        )
    say(f"Revoked the key of {name}.")


def _is_still_replicated(path: Path, revoked: set[str]) -> bool:
    """Whether the fleet has one of these keys, and no supervisor will see this file's change."""
    if not (token := token_file.known_token()):
        return False
    state, is_running = (store := RecordStore(tls.fleet_id(token))).read(), bool(Launch.find())
    configured = state.record.config and state.record.config.keys_file
    if is_running and configured and keys_file_here(store, state, configured) == path:
        return False
    is_valid = revoked & {HASHED + digest for digest in valid_keys(state.record)}
    return bool(is_valid) and (is_running or state.knows_others)


def _names(lines: list[str]) -> list[str]:
    return [name for key, name in map(read_line, lines) if key]


def _keys_file(config: Path | None) -> Path:
    settings, _ = running_settings(config, launch := Launch.find())
    if not (name := settings.fleet.api_keys_file):
        raise CommandError(
            f"{settings.path} names no keys file. Put `api_keys_file: keys.txt` under `args` in "
            "your config, run this again, and then `mlx-fleet reload`."
        )
    if launch and launch.fleet:
        store = RecordStore(launch.fleet)
        return keys_file_here(store, store.read(), name)
    return Path(name).resolve()


def _read(path: Path) -> list[str]:
    return read_lines(str(path)) if path.exists() else []


def _write(path: Path, lines: list[str]) -> None:
    write_private(path, "".join(f"{line}\n" for line in lines))
