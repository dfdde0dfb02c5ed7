"""How an address is written, and whether it is this machine's."""

import socket


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def try_bind(host: str, port: int) -> None:
    """Raise OSError unless a server could listen there."""
    with socket.socket(family_of(host)) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((host, port))


def is_own_address(address: str) -> bool:
    try:
        try_bind(address, 0)
    except OSError:
        return False
    return True
