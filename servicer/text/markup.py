"""The markers that divide a model's output into reasoning, answer and tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from servicer.text.tool_format import PLAIN_FORMAT, ToolFormat
from servicer.text.tools import Toolset

# The sections. These three have the names that mlx-lm's response formats give them.
ANSWER, REASONING, TOOL = "normal", "reasoning", "tool"
# Only white space has come so far: at the very start, and before the answer.
OPENING, BEFORE_ANSWER = "opening", "before answer"


@dataclass(frozen=True, slots=True)
class Markup:
    """The default has no markers: all of the output is the answer."""

    first_section: str = ANSWER
    # For each section, the markers that end it and the section that each one begins.
    exits: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    tools: Toolset = field(default_factory=Toolset)
    tool_format: ToolFormat = PLAIN_FORMAT
    drop_first_space: bool = False


def chat_exits(
    wrapper: Any, tool_format: ToolFormat | None, *, json_answer: bool, constrained: bool
) -> dict[str, dict[str, str]]:
    """The exits of a reply. There is no `tool_format` when no tool may be called."""
    call = {tool_format.start: TOOL} if tool_format else {}
    dropped: tuple[str, ...] = wrapper.structural_markers
    exits: dict[str, dict[str, str]] = {
        OPENING: {**call, **dict.fromkeys(dropped, BEFORE_ANSWER)},
        BEFORE_ANSWER: {**call, **dict.fromkeys(dropped, BEFORE_ANSWER)},
        # In JSON, a marker can only be part of a string.
        ANSWER: {} if json_answer else {**call, **dict.fromkeys(dropped, ANSWER)},
    }
    if wrapper.has_thinking:
        exits[OPENING][wrapper.think_start] = REASONING
        # Left to themselves, some models begin a call without ending their thought.
        exits[REASONING] = {wrapper.think_end: BEFORE_ANSWER, **({} if constrained else call)}
    if tool_format:
        exits[TOOL] = {tool_format.end: BEFORE_ANSWER} if tool_format.end else call
    if not constrained:
        for section, edges in wrapper.response_transitions.items():
            usable = {marker: to for marker, to in edges if tool_format or to != TOOL}
            exits.setdefault(section, {}).update(usable)
    return exits
