"""How `status`, `chat`, `launch` and `check` reach a running fleet over HTTP."""

import contextlib
import os
from collections.abc import Iterator
from typing import Annotated, Any
from urllib.parse import quote

import httpx
import typer

from mlx_fleet.cli.terminal.display import printable
from servicer.agents import KEY_VARIABLE

DEFAULT_URL = "http://127.0.0.1:8000"
TIMEOUT_S = 10

Url = Annotated[
    str,
    typer.Option(
        envvar="MLX_FLEET_URL", help=f"The fleet's HTTP address. A key is read from {KEY_VARIABLE}."
    ),
]


class FleetHttpError(Exception):
    """The fleet is unreachable or refused a request. The message is for the user."""


@contextlib.contextmanager
def connected(url: str) -> Iterator[httpx.Client]:
    """An HTTP client for the fleet.

    An `FleetHttpError` ends the command with one line and status 1.
    """
    try:
        with _client(url) as client:
            yield client
    except FleetHttpError as error:
        print_error(error)
        raise typer.Exit(1) from None


def print_error(error: FleetHttpError) -> None:
    typer.echo(f"Error: {printable(str(error))}", err=True)


@contextlib.contextmanager
def call(client: httpx.Client, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
    """Send a request, and yield the response with its body unread. Raise unless it succeeded."""
    try:
        with client.stream(method, path, **options) as response:
            if not response.is_success:
                raise FleetHttpError(_error_message(response))
            yield response
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        raise FleetHttpError(
            f"Nothing answers at {address_of(client)} ({error}). "
            "Start the fleet, or give its address with --url."
        ) from None
    except httpx.HTTPError as error:
        raise FleetHttpError(f"The connection to {address_of(client)} failed: {error}") from None


def fetch_report(client: httpx.Client) -> dict[str, Any]:
    """Fetch /status, and check that it comes from mlx-fleet."""
    with call(client, "GET", "status") as response, contextlib.suppress(ValueError):
        response.read()
        report = response.json()
        if isinstance(report, dict) and {"serving", "workers", "history"} <= report.keys():
            return report
    raise FleetHttpError(f"The server at {address_of(client)} is not mlx-fleet.")


def served_name(client: httpx.Client, name: str) -> str:
    """The served name that `name` means to the fleet."""
    with call(client, "GET", f"v1/models/{quote(name, safe='', errors='replace')}") as response:
        response.read()
        return str(response.json()["id"])


def _client(url: str) -> httpx.Client:
    try:
        # People paste the base URL that they give to an OpenAI client.
        base = httpx.URL((url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1"))
    except httpx.InvalidURL as error:
        raise FleetHttpError(f"--url is not an address: {error}") from None
    if base.scheme not in ("http", "https") or not base.host or (base.port or 0) > 65_535:
        raise FleetHttpError(f"--url must look like {DEFAULT_URL}, not {url!r}.")
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise FleetHttpError(f"{KEY_VARIABLE} has a character that cannot be sent in a header.")
    return httpx.Client(
        base_url=base,
        headers={"authorization": f"Bearer {key}"} if key else {},
        timeout=TIMEOUT_S,
        # A proxy from the environment cannot reach the local network, and would see the key.
        trust_env=base.scheme == "https",
    )


def address_of(client: httpx.Client) -> str:
    return str(client.base_url.copy_with(userinfo=b"")).rstrip("/")


def _error_message(response: httpx.Response) -> str:
    """The message for an error response."""
    response.read()
    try:
        message = str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        message = f"{response.url.path} answered {response.status_code} {response.reason_phrase}."
    if response.status_code == httpx.codes.UNAUTHORIZED:
        return f"{message} This command reads its key from {KEY_VARIABLE}."
    return message
