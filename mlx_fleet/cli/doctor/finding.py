"""The result type of the doctor's checks."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Finding:
    """One line of the doctor's report, with the remedy if something is wrong."""

    # With "warn" the fleet runs, but worse. With "fail" it does not run.
    level: Literal["ok", "warn", "fail"]
    topic: str
    message: str
    remedy: str = ""
