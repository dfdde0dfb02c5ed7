"""Compaction: the model summarises a conversation that has grown too long."""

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

# The share of the context that the transcript may fill. The rest is for the chat template and the
# summary.
TRANSCRIPT_SHARE = 0.7
# A step of the transcript is never cut below this many characters. The earliest steps are dropped
# instead.
MIN_STEP_CHARACTERS = 200

_SUMMARY_INSTRUCTION = (
    "The record above is of an assistant's work so far. Write the notes from which it can go on "
    "without the record: what the user wants, what has been done and found, with the names of "
    "files and commands, and what is left to do. Write only the notes."
)
_SPEAKERS = {"user": "User", "assistant": "Assistant", "tool": "Result", "summary": "Earlier"}


def summary_request(model: ServedModel, items: Sequence[Item], ignored: list[Ignored]) -> Json:
    """The user message that asks for a summary, with a transcript cut to fit the context.

    It must fit however long the conversation is, because a client may learn that it has to compact
    only when the conversation no longer fits.
    """
    token_budget = TRANSCRIPT_SHARE * model.facts.context_length
    steps = list(_steps(items))
    full_transcript = transcript = "\n\n".join(steps)
    longest = max(map(len, steps), default=0)
    while (
        transcript
        and model.tokenizer.estimate_length(transcript, give_up_at=token_budget) >= token_budget
    ):
        if longest // 2 >= MIN_STEP_CHARACTERS:
            longest //= 2
        else:
            steps = steps[len(steps) // 4 + 1 :]
        transcript = "\n\n".join(_shortened(step, longest) for step in steps)
    if transcript != full_transcript:
        ignored.append(Ignored("what did not fit the context", "input"))
    return {"role": "user", "content": f"{transcript}\n\n{_SUMMARY_INSTRUCTION}"}


def kept_by_compaction(items: Sequence[Item]) -> list[Item]:
    """The items that a summary does not replace: instructions, tools and the effort level."""
    return [item for item in items if item.kind in ("system", "developer", "tools", "effort")]


class CompactionReply(ResponsesReply):
    """A response whose only output item is the summary.

    If the summary is cut off there is no item, so that the client keeps its conversation.
    """

    def __init__(self, settings: Json) -> None:
        super().__init__(settings, {})
        self._written: dict[type, list[str]] = {Text: [], Reasoning: []}

    def read(self, delta: Delta) -> list[Event]:
        for part in delta.parts:
            if isinstance(part, Text | Reasoning):
                self._written[type(part)].append(part.text)
        events: list[Event] = []
        if delta.finish and delta.finish.reason != "length":
            answer = "".join(self._written[Text]).strip()
            reasoning = "".join(self._written[Reasoning]).strip()
            summary = answer or reasoning
            if not summary:
                raise InternalError("The model wrote no summary. Try again.")
            added = self._add("cmp", type="compaction", encrypted_content=SUMMARY_PREFIX + summary)
            events = [added, self._complete("completed")]
        return events + super().read(dataclasses.replace(delta, parts=()))


class CompactedReply(CompactionReply):
    """The Reply for /v1/responses/compact: the items that are kept, and then the summary."""

    def __init__(self, settings: Json, kept: Sequence[Item]) -> None:
        super().__init__(settings)
        self._kept = kept

    def body(self, usage: TokenUsage) -> Json:
        response = super().body(usage)
        if not response["output"]:
            raise InvalidRequestError(
                "The summary was cut off at the limit on output tokens.", "max_output_tokens"
            )
        kept = [listed_item(item, index) for index, item in enumerate(self._kept)]
        return {
            **{key: response[key] for key in ("id", "created_at", "usage")},
            "object": "response.compaction",
            "output": [*kept, *response["output"]],
        }


def _steps(items: Sequence[Item]) -> Iterator[str]:
    """The transcript's text for each item that belongs in it."""
    for item in items:
        if item.kind == "call":
            yield f"Call: {item.name} {item.value}"
        elif item.kind in _SPEAKERS:
            yield f"{_SPEAKERS[item.kind]}: {item.content.text()}"


def _shortened(step: str, longest: int) -> str:
    """Cut the middle out of a step that is longer than `longest` characters."""
    half = longest // 2
    return step if len(step) <= longest else f"{step[:half]} […] {step[-half:]}"
