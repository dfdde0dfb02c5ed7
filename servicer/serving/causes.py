"""Why a request failed, in words that anyone who sees its record may read."""

import re

from servicer.protocol import errors

# The server writes these messages from its own facts and from counts alone.
_NEVER_QUOTING = (
    errors.ContextLengthError,
    errors.OverloadedError,
    errors.PreconditionError,
    errors.UnavailableError,
)
MAX_CHARACTERS = 600


def cause_of(error: Exception) -> str:
    """Other messages are for the caller only: they may quote the request."""
    if not isinstance(error, errors.FleetError):
        return f"The server failed with {type(error).__name__}. Its log has the details."
    if isinstance(error, errors.InternalError):
        return error.public[:MAX_CHARACTERS]
    if isinstance(error, _NEVER_QUOTING):
        return error.message[:MAX_CHARACTERS]
    if isinstance(error, errors.NotFoundError):
        if error.param == "model":
            return "It asked for a model that is not served, under that name or as an alias."
        return "It went on from an earlier response or item that is not stored."
    # A path starts with one of the API's own fields. Its later steps may be the caller's.
    field = re.match(r"[a-z_]*", error.param or "")
    subject = f"Its field {field[0]}" if field and field[0] else "The request"
    return f"{subject} was not valid. The caller's error message has the details."
