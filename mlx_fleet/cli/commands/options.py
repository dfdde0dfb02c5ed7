"""The arguments that several commands share."""

import ipaddress
from pathlib import Path
from typing import Annotated

import typer

from servicer.config_values import size_in_bytes

DEFAULT_RAY_PORT = 6379


def _size(text: str) -> int:
    try:
        return size_in_bytes(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _ip_address(text: str) -> str:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not an IP address") from None
    if address.is_unspecified:
        raise typer.BadParameter(f"other Macs cannot call {text}; name one of this Mac's addresses")
    return str(address)


Config = Annotated[
    Path | None,
    typer.Argument(help="A config file. Default: ./serve_config.yaml, or else the built-in one."),
]
Model = Annotated[
    str | None,
    typer.Option(help="A Hugging Face id or a folder, served in place of the config's models."),
]
Host = Annotated[
    str | None, typer.Option(help="The address to listen on. 0.0.0.0 lets other machines call.")
]
HttpPort = Annotated[int | None, typer.Option(min=1, max=65535, help="Default: 8000.")]
GrpcPort = Annotated[int | None, typer.Option(min=1, max=65535, help="Default: 9000.")]
RequestStatistics = Annotated[
    bool,
    typer.Option("--enable-request-statistics", help="Keep and log a record of each request."),
]
Memory = Annotated[
    int | None,
    typer.Option(
        parser=_size,
        metavar="SIZE",
        help="The memory that models may use here, such as 24GB. Default: the GPU's share.",
    ),
]
NodeIp = Annotated[
    str | None,
    typer.Option(
        parser=_ip_address, metavar="IP", help="The address at which other Macs reach this one."
    ),
]
