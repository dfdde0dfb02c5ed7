"""Watches every request."""

from servicer.backend import Backend
from servicer.config import FleetConfig
from servicer.requests.trace import ChoiceTrace, Trace


class Monitor:
    def __init__(self, config: FleetConfig, backend: Backend) -> None:
        self.generated_tokens = 0

    def opened(self, trace: Trace) -> None:
        pass

    def generating(self, trace: Trace, choice: ChoiceTrace, tokens: int, now: float) -> None:
        self.generated_tokens += tokens

    def closed(self, trace: Trace) -> None:
        pass
