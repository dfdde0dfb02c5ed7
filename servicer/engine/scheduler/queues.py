"""The stages of a scheduler's sequences."""

from dataclasses import dataclass, field

from servicer.engine.scheduler.sequence import Sequence
from servicer.protocol.backend import Priority


@dataclass(eq=False)
class SequenceQueues:
    """A sequence is waiting, then prefilling, then running.

    In the last two stages it is "started", and holds a row and KV memory.
    """

    waiting: list[Sequence] = field(default_factory=list)
    prefilling: list[Sequence] = field(default_factory=list)
    running: list[Sequence] = field(default_factory=list)

    @property
    def started(self) -> list[Sequence]:
        return self.running + self.prefilling

    @property
    def sequences(self) -> list[Sequence]:
        return self.running + self.prefilling + self.waiting

    def remove(self, sequence: Sequence) -> bool:
        """Remove a sequence from its stage, and return whether it had started."""
        stage = next(s for s in (self.running, self.prefilling, self.waiting) if sequence in s)
        stage.remove(sequence)
        return stage is not self.waiting


def with_priority(priority: Priority, sequences: list[Sequence]) -> list[Sequence]:
    return [sequence for sequence in sequences if sequence.request.priority == priority]
