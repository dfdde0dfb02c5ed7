"""The errors that clients can see. Each entrypoint maps these classes to its own status codes."""


class FleetError(Exception):
    """A failure whose message is written for the client. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, public: str = "") -> None:
        """`public` is the cause for the request's record, since `message` may quote the request."""
        super().__init__(message, param)
        self.message = message
        self.param = param
        self.public = public

    def __str__(self) -> str:
        return self.message


class InvalidRequestError(FleetError):
    """The request is wrong, and sending it again will not help."""


class ContextLengthError(InvalidRequestError):
    """The request is longer than the model's context or the worker's memory allows."""


class DuplicateRequestError(FleetError):
    """A running request already has this request's id."""


class NotFoundError(FleetError):
    """The requested model or record does not exist."""


class UnauthenticatedError(FleetError):
    """The caller is not trusted and gave no valid key."""


class PreconditionError(FleetError):
    """The server or the model is not set up to serve this kind of request."""


class OverloadedError(FleetError):
    """The queue is full. Try again shortly."""


class UnavailableError(FleetError):
    """No worker can serve the model now."""


class MigrationError(UnavailableError):
    """A worker released a healthy stream, so that it can resume on another replica."""


class AbortedError(FleetError):
    """The request was aborted by someone other than its client."""


class InternalError(FleetError):
    """The request failed inside the server."""
