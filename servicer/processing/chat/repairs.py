"""Rewrites a conversation into an order and a form that its chat template preserves.

Each repair asks whether the template preserves a probe conversation of some shape, written in the
letters of `probes.conversation`, and changes only the messages that have that shape. A later turn
therefore leaves the earlier turns as they are in the prefix cache.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from servicer.processing.chat.probes import TEXT_BEFORE_CALLS
from servicer.processing.chat.template import FILLER
from servicer.processing.fields import Json
from servicer.processing.formats.call_writer import write_calls
from servicer.processing.formats.format import OutputFormat, ToolCallSyntax, fill
from servicer.processing.formats.values import as_json

# Given a shape such as "UCT", says whether the template preserves a conversation of that shape.
PreservesShape = Callable[[str], bool]


def repaired(messages: list[Json], preserves: PreservesShape) -> list[Json]:
    """Apply each repair that the template needs."""
    messages = list(_repair_results(messages, preserves))
    messages = _repair_system(messages, preserves)
    messages = list(_with_fillers(_merge_repeated_roles(messages, preserves), preserves))
    if preserves("UBT") and preserves("UBTAU"):
        return messages
    return [
        {**m, "content": "", TEXT_BEFORE_CALLS: m["content"]} if m.get("tool_calls") else m
        for m in messages
    ]


def with_tools_described(
    messages: list[Json], tools: Sequence[Json], syntax: ToolCallSyntax
) -> list[Json]:
    """Describe the tools and the call syntax in the system prompt."""
    listing = "\n".join(as_json(tool["function"]) for tool in tools)
    function = {"name": "FUNCTION", "arguments": {"PARAMETER": "VALUE"}}
    example = write_calls(syntax, [{"id": "a1b2c3d4e", "function": function}])
    text = (
        f"You can call these functions:\n{listing}\n\n"
        f"To call one, write this and wait for the result:\n{example}"
    )
    count = _count_leading_system(messages)
    return [_merge([*messages[:count], {"role": "system", "content": text}]), *messages[count:]]


def with_calls_as_text(
    messages: list[Json], format: OutputFormat, syntax: ToolCallSyntax, *, keep_results: bool
) -> list[Json]:
    """Write tool calls into the message text, for a template that does not render them.

    Tool results become user messages, unless `keep_results` is set.
    """

    def rewritten(message: Json) -> Json:
        if message["role"] == "tool" and not keep_results:
            return _result_as_user(message)
        if not (calls := message.get("tool_calls")):
            return message
        text = message["content"] and fill(format.before_calls, text=message["content"])
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return {**rest, "content": text + write_calls(syntax, calls)}

    return [rewritten(message) for message in messages]


def with_results_in_order(messages: list[Json]) -> list[Json]:
    """Sort tool results into the order of their calls.

    If a template shows no call ids, only the order ties a result to its call.
    """
    ordered = []
    for turn, results in _exchanges(messages):
        indexes = {call["id"]: index for index, call in enumerate(_calls(turn))}
        results.sort(key=lambda result: indexes.get(result["tool_call_id"], len(indexes)))
        ordered += [turn, *results] if turn else results
    return ordered


def _repair_results(messages: list[Json], preserves: PreservesShape) -> Iterator[Json]:
    """Rewrite the unnamed results, parallel calls and results without a call that would be lost."""
    names: dict[str, str] = {}
    for turn, results in _exchanges(messages):
        calls = _calls(turn)
        names.update((call["id"], call["function"]["name"]) for call in calls)
        if not preserves("UCt"):
            results = [{"name": names.get(r["tool_call_id"], "tool"), **r} for r in results]
        if turn and len(calls) > 1 and not preserves("UDTT"):
            yield from _one_call_per_turn(turn, results)
            continue
        if not calls and not (preserves("UAT") and preserves("UT") and turn):
            results = [_result_as_user(result) for result in results]
        yield from [turn, *results] if turn else results


def _one_call_per_turn(turn: Json, results: list[Json]) -> Iterator[Json]:
    """Split a turn with parallel calls into turns of one call, each followed by its result."""
    by_id: dict[str, list[Json]] = {}
    for result in results:
        by_id.setdefault(result["tool_call_id"], []).append(result)
    for call in turn["tool_calls"]:
        yield {**turn, "tool_calls": [call]}
        turn = {"role": "assistant", "content": ""}
        if answers := by_id.get(call["id"]):
            yield answers.pop(0)
    for others in by_id.values():
        yield from map(_result_as_user, others)


def _repair_system(messages: list[Json], preserves: PreservesShape) -> list[Json]:
    """Merge, move or relabel the system messages that the template would drop or refuse."""
    count = _count_leading_system(messages)
    system, rest = messages[:count], messages[count:]
    if not (preserves("UASU") and preserves("USA")):
        rest = [{**m, "role": "user"} if m["role"] == "system" else m for m in rest]
    if count > 1 and not preserves("SSU"):
        system = [_merge(system)]
    if system and not (preserves("SU") and (rest or preserves("S"))):
        return [{**_merge(system), "role": "user"}, *rest]
    begins_with_user = not rest or rest[0]["role"] == "user"
    if not (begins_with_user or (preserves("AU") and preserves("SA") and preserves("CTU"))):
        rest.insert(0, {"role": "user", "content": FILLER})
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if system and users and users[-1] < len(rest) - 1 and not preserves("SUA"):
        # This template shows the system prompt only inside a user message that comes last.
        rest[users[-1]] = _merge([*system, rest[users[-1]]])
        return rest
    return system + rest


def _merge_repeated_roles(messages: list[Json], preserves: PreservesShape) -> list[Json]:
    """Merge consecutive messages of one role, if the template needs the roles to alternate."""
    repeatable = {"user": preserves("UU"), "assistant": preserves("UAAU")}
    runs: list[list[Json]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        role = message["role"]
        if last.get("role") == role and not (repeatable.get(role, True) or _calls(last)):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merge(run) for run in runs]


def _with_fillers(messages: list[Json], preserves: PreservesShape) -> Iterator[Json]:
    """Add the assistant messages that the template demands, and fill those that are empty."""
    last: Json = {}
    for message in messages:
        after_call = last.get("role") == "tool" or _calls(last)
        if message["role"] == "user" and after_call and not preserves("UCTU"):
            yield {"role": "assistant", "content": FILLER}
        is_empty = message["role"] == "assistant" and not (message["content"] or _calls(message))
        yield {**message, "content": FILLER} if is_empty else message
        last = message


def _exchanges(messages: list[Json]) -> list[tuple[Json | None, list[Json]]]:
    """Pair each message that is not a tool result with the results that follow it.

    The first pair has None, and the results that come before any other message.
    """
    exchanges: list[tuple[Json | None, list[Json]]] = [(None, [])]
    for message in messages:
        if message["role"] == "tool":
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    return exchanges


def _calls(message: Json | None) -> list[Json]:
    return list(message.get("tool_calls", ())) if message else []


def _count_leading_system(messages: list[Json]) -> int:
    return len(list(itertools.takewhile(lambda message: message["role"] == "system", messages)))


def _result_as_user(result: Json) -> Json:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _merge(run: list[Json]) -> Json:
    merged = {key: value for message in run for key, value in message.items()}
    for key in ("content", "reasoning_content"):
        if key in merged:
            merged[key] = "\n\n".join(filter(None, (message.get(key) for message in run)))
    return merged
