"""The transport between pipeline ranks. Each rank sends to the next, and the last to rank 0."""

from typing import Any, Protocol

from servicer.protocol.errors import UnavailableError


class PipelineBrokenError(UnavailableError):
    """A pipeline rank is lost, so the whole pipeline must stop."""


class PipelineChannel(Protocol):
    """One rank's connection to its neighbours. Messages arrive whole, once and in order."""

    def send(self, message: object) -> None:
        """Queue a message for the next rank, without waiting."""
        ...

    def receive(self) -> Any:
        """Block until the previous rank's next message arrives, or raise PipelineBrokenError."""
        ...
