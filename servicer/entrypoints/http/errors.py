"""Maps each error to its HTTP status, and to the error format of each API."""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from servicer.entrypoints.http.encoding import json_response
from servicer.processing.fields import Json
from servicer.protocol import errors

RETRY_AFTER_S = 1


class BodyTooLargeError(errors.InvalidRequestError):
    """The body is above the limit."""


class BodyTimeoutError(errors.InvalidRequestError):
    """The client did not finish sending the body."""


class MethodNotAllowedError(errors.InvalidRequestError):
    """The path exists, but not for this method."""


class PreviousResponseError(errors.InvalidRequestError):
    """No stored response has the request's `previous_response_id`."""


# Each error class with its HTTP status, OpenAI's code and Anthropic's type. The first match wins,
# so a subclass comes before its parent.
_ERROR_CODES: tuple[tuple[type[errors.FleetError], int, str | None, str], ...] = (
    (BodyTooLargeError, 413, "request_too_large", "request_too_large"),
    (BodyTimeoutError, 408, "request_timeout", "timeout_error"),
    (MethodNotAllowedError, 405, None, "invalid_request_error"),
    (PreviousResponseError, 400, "previous_response_not_found", "invalid_request_error"),
    (errors.ContextLengthError, 400, "context_length_exceeded", "invalid_request_error"),
    (errors.InvalidRequestError, 400, None, "invalid_request_error"),
    (errors.PreconditionError, 400, None, "invalid_request_error"),
    (errors.UnauthenticatedError, 401, "invalid_api_key", "authentication_error"),
    (errors.NotFoundError, 404, "not_found", "not_found_error"),
    (errors.DuplicateRequestError, 409, "duplicate_request_id", "invalid_request_error"),
    (errors.OverloadedError, 429, "rate_limit_exceeded", "rate_limit_error"),
    (errors.UnavailableError, 503, "service_unavailable", "overloaded_error"),
    (errors.AbortedError, 503, "request_aborted", "api_error"),
    (errors.FleetError, 500, None, "api_error"),
)


def openai_error(error: errors.FleetError) -> Json:
    status, code, _ = _codes(error)
    if isinstance(error, errors.NotFoundError) and error.param == "model":
        code = "model_not_found"
    kind = "rate_limit_error" if status == 429 else "invalid_request_error"
    return {
        "error": {
            "message": error.message,
            "type": "server_error" if status >= 500 else kind,
            "param": error.param,
            "code": code,
        }
    }


def anthropic_error(error: errors.FleetError) -> Json:
    return {"type": "error", "error": {"type": _codes(error)[2], "message": error.message}}


def ollama_error(error: errors.FleetError) -> Json:
    return {"error": error.message}


def route_path(scope: Scope) -> str:
    """The request's path below the server's `root_path`."""
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def is_anthropic_request(scope: Scope) -> bool:
    return "/v1/messages" in scope["path"] or "anthropic-version" in Headers(scope=scope)


def error_response(error: errors.FleetError, scope: Scope) -> Response:
    """The HTTP response for an error, in the format of the API that was called."""
    status = _codes(error)[0]
    headers = {}
    # Both vendors' SDKs try again after 409, 429 and 5xx unless they are told not to.
    if isinstance(error, errors.AbortedError | errors.DuplicateRequestError):
        headers["x-should-retry"] = "false"
    elif status in (429, 503):
        headers["retry-after"] = str(RETRY_AFTER_S)
    elif status == 408:
        headers["connection"] = "close"
    elif status == 401:
        headers["www-authenticate"] = "Bearer"
    if route_path(scope).startswith("/api/"):
        body = ollama_error(error)
    elif is_anthropic_request(scope):
        body = {**anthropic_error(error), "request_id": scope["state"]["request_id"]}
    else:
        body = openai_error(error)
    return json_response(body, status, headers)


def _codes(error: errors.FleetError) -> tuple[int, str | None, str]:
    return next(row[1:] for row in _ERROR_CODES if isinstance(error, row[0]))
