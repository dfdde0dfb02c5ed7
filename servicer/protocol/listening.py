"""Where and how a server listens for HTTP and gRPC."""

from pydantic import BaseModel


class ListenOptions(BaseModel, frozen=True):
    """The names are those of Ray Serve's `http_options`. A port of 0 takes any free one."""

    host: str
    port: int
    grpc_port: int
    # As Serve's proxy does, an ingress listens for gRPC on every interface.
    grpc_host: str = "::"
    root_path: str = ""
    keep_alive_timeout_s: int = 90
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_keyfile_password: str | None = None
    ssl_ca_certs: str | None = None
