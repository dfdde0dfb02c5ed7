"""Rewrites a conversation into an order and form of which a template loses nothing.

Each repair asks whether the template keeps a small conversation of some shape, in the letters of
`probes.conversation`, and changes only the places that have that shape. So a later turn leaves
the earlier ones as they were cached.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from servicer.processing.chat.probes import TEXT_BEFORE_CALLS
from servicer.processing.chat.template import FILLER
from servicer.processing.fields import Json
from servicer.processing.formats.call_writer import write_calls
from servicer.processing.formats.format import Format, Syntax, fill
from servicer.processing.formats.values import as_json

Keeps = Callable[[str], bool]


def repaired(messages: list[Json], keeps: Keeps) -> list[Json]:
    messages = list(_results_in_place(messages, keeps))
    messages = _system_in_place(messages, keeps)
    messages = list(_alternating(_merged(messages, keeps), keeps))
    if keeps("UBT") and keeps("UBTAU"):
        return messages
    return [
        {**m, "content": "", TEXT_BEFORE_CALLS: m["content"]} if m.get("tool_calls") else m
        for m in messages
    ]


def with_tools_described(messages: list[Json], tools: Sequence[Json], syntax: Syntax) -> list[Json]:
    listing = "\n".join(as_json(tool["function"]) for tool in tools)
    function = {"name": "FUNCTION", "arguments": {"PARAMETER": "VALUE"}}
    example = write_calls(syntax, [{"id": "a1b2c3d4e", "function": function}])
    text = (
        f"You can call these functions:\n{listing}\n\n"
        f"To call one, write this and wait for the result:\n{example}"
    )
    count = _leading_system(messages)
    return [_merge([*messages[:count], {"role": "system", "content": text}]), *messages[count:]]


def with_calls_as_text(
    messages: list[Json], format: Format, syntax: Syntax, *, keep_results: bool
) -> list[Json]:
    """For a template that does not write calls."""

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
    """For a template that shows no ids, where only its place ties a result to its call."""
    ordered = []
    for turn, results in _exchanges(messages):
        places = {call["id"]: place for place, call in enumerate(_calls(turn))}
        results.sort(key=lambda result: places.get(result["tool_call_id"], len(places)))
        ordered += [turn, *results] if turn else results
    return ordered


def _results_in_place(messages: list[Json], keeps: Keeps) -> Iterator[Json]:
    names: dict[str, str] = {}
    for turn, results in _exchanges(messages):
        calls = _calls(turn)
        names.update((call["id"], call["function"]["name"]) for call in calls)
        if not keeps("UCt"):
            results = [{"name": names.get(r["tool_call_id"], "tool"), **r} for r in results]
        if turn and len(calls) > 1 and not keeps("UDTT"):
            yield from _one_call_a_turn(turn, results)
            continue
        if not (calls or (keeps("UAT") and keeps("UT") and turn)):
            results = [_result_as_user(result) for result in results]
        yield from [turn, *results] if turn else results


def _one_call_a_turn(turn: Json, results: list[Json]) -> Iterator[Json]:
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


def _system_in_place(messages: list[Json], keeps: Keeps) -> list[Json]:
    count = _leading_system(messages)
    system, rest = messages[:count], messages[count:]
    if not (keeps("UASU") and keeps("USA")):
        rest = [{**m, "role": "user"} if m["role"] == "system" else m for m in rest]
    if count > 1 and not keeps("SSU"):
        system = [_merge(system)]
    if system and not (keeps("SU") and (rest or keeps("S"))):
        return [{**_merge(system), "role": "user"}, *rest]
    begins_with_user = not rest or rest[0]["role"] == "user"
    if not (begins_with_user or (keeps("AU") and keeps("SA") and keeps("CTU"))):
        rest.insert(0, {"role": "user", "content": FILLER})
    users = [place for place, message in enumerate(rest) if message["role"] == "user"]
    if system and users and users[-1] < len(rest) - 1 and not keeps("SUA"):
        # This template shows the system prompt only within a user's message that comes last.
        rest[users[-1]] = _merge([*system, rest[users[-1]]])
        return rest
    return system + rest


def _merged(messages: list[Json], keeps: Keeps) -> list[Json]:
    repeatable = {"user": keeps("UU"), "assistant": keeps("UAAU")}
    runs: list[list[Json]] = []
    for message in messages:
        last, role = runs[-1][-1] if runs else {}, message["role"]
        if last.get("role") == role and not (repeatable.get(role, True) or _calls(last)):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merge(run) for run in runs]


def _alternating(messages: list[Json], keeps: Keeps) -> Iterator[Json]:
    last: Json = {}
    for message in messages:
        after_call = last.get("role") == "tool" or _calls(last)
        if message["role"] == "user" and after_call and not keeps("UCTU"):
            yield {"role": "assistant", "content": FILLER}
        is_empty = message["role"] == "assistant" and not (message["content"] or _calls(message))
        yield {**message, "content": FILLER} if is_empty else message
        last = message


def _exchanges(messages: list[Json]) -> list[tuple[Json | None, list[Json]]]:
    """Each message that is no result, with the results that follow it."""
    exchanges: list[tuple[Json | None, list[Json]]] = [(None, [])]
    for message in messages:
        if message["role"] == "tool":
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    return exchanges


def _calls(message: Json | None) -> list[Json]:
    return list(message.get("tool_calls", ())) if message else []


def _leading_system(messages: list[Json]) -> int:
    return len(list(itertools.takewhile(lambda message: message["role"] == "system", messages)))


def _result_as_user(result: Json) -> Json:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _merge(run: list[Json]) -> Json:
    merged = {key: value for message in run for key, value in message.items()}
    for key in ("content", "reasoning_content"):
        if key in merged:
            merged[key] = "\n\n".join(filter(None, (message.get(key) for message in run)))
    return merged
