"""A count of the steps of a model's load, by which the controller tells slow from hung."""

_steps = 0


def note_progress() -> None:
    """Count one step, such as a block that was hashed or a tensor that was read."""
    global _steps
    _steps += 1


def progress_steps() -> int:
    """The steps of this process so far. Only a change matters, so a lost update does no harm."""
    return _steps
