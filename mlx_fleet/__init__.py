"""mlx-fleet turns a group of Apple Silicon Macs into one dependable LLM endpoint."""

from mlx_fleet.application import add_grpc_services, build_app
from mlx_fleet.client import Client, connect
from mlx_fleet.results import (
    Embeddings,
    EmbedOptions,
    GenerationOptions,
    Output,
    Ranked,
    Ranking,
    RerankOptions,
    TokenLogprob,
    ToolCall,
    Usage,
)
from servicer.protocol.errors import (
    AbortedError,
    ContextLengthError,
    DuplicateRequestError,
    FleetError,
    InternalError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    PreconditionError,
    UnavailableError,
)

__all__ = [
    "AbortedError",
    "Client",
    "ContextLengthError",
    "DuplicateRequestError",
    "EmbedOptions",
    "Embeddings",
    "FleetError",
    "GenerationOptions",
    "InternalError",
    "InvalidRequestError",
    "NotFoundError",
    "Output",
    "OverloadedError",
    "PreconditionError",
    "Ranked",
    "Ranking",
    "RerankOptions",
    "TokenLogprob",
    "ToolCall",
    "UnavailableError",
    "Usage",
    "add_grpc_services",
    "build_app",
    "connect",
]
