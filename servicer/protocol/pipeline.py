"""The transport between pipeline ranks. Each rank sends to the next, and the last to rank 0."""

from typing import Protocol, TypeVar

from servicer.protocol.errors import UnavailableError

Message = TypeVar("Message")


class PipelineBrokenError(UnavailableError):
    """A pipeline rank is lost, so the whole pipeline must stop."""


class PipelineChannel(Protocol[Message]):
    """One rank's connection to its neighbours. Messages arrive whole, once and in order."""

    def send(self, message: Message) -> None:
        """Queue a message for the next rank, without waiting."""
        ...

    def receive(self) -> Message:
        """Block until the previous rank's next message arrives, or raise PipelineBrokenError."""
        ...
