"""The errors that clients can see. Each front maps these classes to its own codes."""


class FleetError(Exception):
    """A failure whose message is written for the client."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.message = message
        self.param = param

    def __str__(self) -> str:
        return self.message


class InvalidRequestError(FleetError):
    """The request is wrong, and sending it again will not help."""


class ContextLengthError(InvalidRequestError):
    """The request is longer than the model's context or the worker's memory allows."""


class DuplicateRequestError(FleetError):
    """A running request has the same id."""


class NotFoundError(FleetError):
    """No model or record has that name."""


class UnauthenticatedError(FleetError):
    """The caller is not trusted and gave no valid key."""


class PreconditionError(FleetError):
    """The server is not set up to do this."""


class OverloadedError(FleetError):
    """The queue is full. Try again shortly."""


class UnavailableError(FleetError):
    """Nothing can serve the model now."""


class MigrationError(UnavailableError):
    """A worker let go of a healthy stream, which can go on elsewhere."""


class AbortedError(FleetError):
    """Someone other than this client ended the request."""


class InternalError(FleetError):
    """The request failed inside the server."""

    def __init__(self, message: str, param: str | None = None, public: str = "") -> None:
        """`public` is for its record. The message may hold text that quotes the request."""
        super().__init__(message, param)
        self.public = public or "The request failed inside the server."
