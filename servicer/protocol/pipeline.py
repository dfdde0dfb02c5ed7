"""What joins the shards of a split model. Each sends to the next, and the last to the first."""

from typing import Any, Protocol

from servicer.protocol.errors import UnavailableError


class PipelineBrokenError(UnavailableError):
    """A shard is lost, and its group cannot go on."""


class PipelineChannel(Protocol):
    """One shard's place in it. Messages arrive whole, once and in order."""

    def send(self, message: object) -> None:
        """This does not wait."""
        ...

    def receive(self) -> Any:
        """This blocks until a message comes, or raises BrokenRingError."""
        ...
