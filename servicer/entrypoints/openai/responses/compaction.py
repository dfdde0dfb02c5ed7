"""Compaction: the model sums up a conversation that has grown too long."""

import dataclasses
from collections.abc import Iterator, Sequence

from servicer.entrypoints.http.encoding import Event
from servicer.entrypoints.openai.responses.items import SUMMARY_PREFIX, Item, listed_item
from servicer.entrypoints.openai.responses.reply import ResponsesReply
from servicer.metrics.trace import TokenUsage
from servicer.processing.fields import Json
from servicer.processing.ignored import Ignored
from servicer.processing.output_parsers.parts import Reasoning, Text
from servicer.processing.served_model import ServedModel
from servicer.protocol.errors import InternalError, InvalidRequestError
from servicer.serving.choice import Delta

# The rest of the context is left for the template and the summary.
RECORD_SHARE = 0.7
# Rather than cut steps to fewer characters than this, the earliest are left out.
SHORTEST_STEP = 200

_TASK = (
    "The record above is of an assistant's work so far. Write the notes from which it can go on "
    "without the record: what the user wants, what has been done and found, with the names of "
    "files and commands, and what is left to do. Write only the notes."
)
_SPEAKERS = {"user": "User", "assistant": "Assistant", "tool": "Result", "summary": "Earlier"}


def summary_request(model: ServedModel, items: Sequence[Item], ignored: list[Ignored]) -> Json:
    """One message that fits the context however long the conversation is.

    A client may only learn that it must compact when the conversation no longer fits.
    """
    room = RECORD_SHARE * model.facts.context_length
    steps = list(_steps(items))
    whole = record = "\n\n".join(steps)
    longest = max(map(len, steps), default=0)
    while record and model.tokenizer.estimate_length(record, give_up_at=room) >= room:
        if longest // 2 >= SHORTEST_STEP:
            longest //= 2
        else:
            steps = steps[len(steps) // 4 + 1 :]
        record = "\n\n".join(_shortened(step, longest) for step in steps)
    if record != whole:
        ignored.append(Ignored("what did not fit the context", "input"))
    return {"role": "user", "content": f"{record}\n\n{_TASK}"}


def outlasting(items: Sequence[Item]) -> list[Item]:
    """What a summary does not replace."""
    return [item for item in items if item.kind in ("system", "developer", "tools", "effort")]


class CompactionReply(ResponsesReply):
    """Its one item is the summary. Without a whole one it has none, so nothing is lost."""

    def __init__(self, settings: Json) -> None:
        super().__init__(settings, {})
        self._written: dict[type, list[str]] = {Text: [], Reasoning: []}

    def read(self, delta: Delta) -> list[Event]:
        for part in delta.parts:
            if isinstance(part, Text | Reasoning):
                self._written[type(part)].append(part.text)
        events: list[Event] = []
        if delta.finish and delta.finish.reason != "length":
            answer, thought = ("".join(pieces).strip() for pieces in self._written.values())
            if not (summary := answer or thought):
                raise InternalError("The model wrote no summary. Try again.")
            added = self._add("cmp", type="compaction", encrypted_content=SUMMARY_PREFIX + summary)
            events = [added, self._complete("completed")]
        return events + super().read(dataclasses.replace(delta, parts=()))


class CompactedReply(CompactionReply):
    """The reply of /v1/responses/compact: the items that outlast the summary, and the summary."""

    def __init__(self, settings: Json, kept: Sequence[Item]) -> None:
        super().__init__(settings)
        self._kept = kept

    def body(self, usage: TokenUsage) -> Json:
        whole = super().body(usage)
        if not whole["output"]:
            raise InvalidRequestError(
                "The summary was cut off at the limit on output tokens.", "max_output_tokens"
            )
        kept = [listed_item(item, number) for number, item in enumerate(self._kept)]
        return {
            **{key: whole[key] for key in ("id", "created_at", "usage")},
            "object": "response.compaction",
            "output": [*kept, *whole["output"]],
        }


def _steps(items: Sequence[Item]) -> Iterator[str]:
    for item in items:
        if item.kind == "call":
            yield f"Call: {item.name} {item.value}"
        elif item.kind in _SPEAKERS:
            yield f"{_SPEAKERS[item.kind]}: {item.content.text()}"


def _shortened(step: str, longest: int) -> str:
    half = longest // 2
    return step if len(step) <= longest else f"{step[:half]} […] {step[-half:]}"
