"""Writes the llguidance grammar of a reply: optional thinking, then JSON or tool calls."""

import json
import re
from dataclasses import dataclass
from typing import Any

from servicer import limits
from servicer.errors import InvalidRequestError, PreconditionError
from servicer.models.catalog import ServedModel
from servicer.text.fields import Json
from servicer.text.tool_format import PLAIN_FORMAT, ToolFormat
from servicer.text.tools import Toolset

# Free white space lets a weak model write nothing else until it runs out of tokens.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True, slots=True)
class Thinking:
    # Empty when the prompt has already opened the thought.
    start: str
    end: str


def write_grammar(
    model: ServedModel,
    *,
    schema: Json | None,
    tools: Toolset,
    tool_format: ToolFormat = PLAIN_FORMAT,
    thinking: Thinking | None = None,
) -> str:
    """This blocks the first time, while the vocabulary is read."""
    writer = _Writer(model)
    answers = []
    if schema is not None and not tools.required:
        answers.append(writer.json(schema))
    if tools.allowed:
        start, end = writer.marker(tool_format.start), writer.marker(tool_format.end)
        writer.rule("call", f"SPACE? ({writer.calls(tools)}) SPACE? {end}")
        writer.rule("calls", f"call (SPACE? {start} call)* SPACE?" if tools.parallel else "call")
        if tools.required or schema is not None:
            answers.append(f"{start} calls")
        else:
            answers += writer.text_or_text_until(tool_format.start, then="calls")
    writer.rule("answer", " | ".join(answers))
    if thinking is None:
        writer.rule("start", "answer")
    else:
        thought = f"{writer.marker(thinking.start)} {writer.text_until(thinking.end)} SPACE?"
        writer.rule("start", f"({thought})? answer" if thinking.start else f"{thought} answer")
    return writer.grammar()


def grammar_vocabulary(model: ServedModel) -> Any:
    try:
        return model.tokenizer.grammar_tokenizer(model.facts.vocab_size, model.facts.eos_token_ids)
    except ValueError as error:
        raise PreconditionError(
            f"The tokenizer of {model.name} cannot enforce a schema or a tool call: {error}"
        ) from None


def _closed(parameters: Json) -> Json:
    """A function takes the parameters that it lists and no others, unless it says so."""
    plain = parameters.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf", "patternProperties"})
    only_listed = {"additionalProperties": False} if plain and "properties" in parameters else {}
    return {**only_listed, **parameters, "type": "object"}


class _Writer:
    def __init__(self, model: ServedModel) -> None:
        self._tokenizer = model.tokenizer
        self._vocabulary = grammar_vocabulary(model)
        self._rules = [r"SPACE: /[ \n]{1,2}/"]
        # Each schema is a grammar of its own, so that its $ref paths start at its own root.
        self._schemas: list[Json] = []

    def grammar(self) -> str:
        grammars = [{"lark_grammar": "\n".join(self._rules)}, *self._schemas]
        try:
            grammar = json.dumps({"grammars": grammars}, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"The schema is not JSON: {error}") from None
        limits.require_at_most(len(grammar), limits.SCHEMA_BYTES, "bytes of schema")
        return grammar

    def rule(self, name: str, body: str) -> str:
        self._rules.append(f"{name}: {body}")
        return name.partition("[")[0]

    def json(self, schema: Json, *, lenient: bool = False) -> str:
        name = f"schema{len(self._schemas)}"
        options = {**_COMPACT, "lenient": lenient, "coerce_one_of": lenient}
        self._schemas.append({"name": name, "json_schema": {**schema, "x-guidance": options}})
        return f"@{name}"

    def calls(self, tools: Toolset) -> str:
        choices = []
        for function in (tool["function"] for tool in tools.definitions):
            if (name := function["name"]) in tools.allowed:
                head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
                # Agents' tools use keywords that llguidance lacks; only a strict one is refused.
                arguments = self.json(
                    _closed(function["parameters"]), lenient=name not in tools.strict
                )
                choices.append(f'{json.dumps(head)} {arguments} "}}"')
        return " | ".join(choices)

    def marker(self, text: str) -> str:
        """llguidance never lets text match a special token, so those go by their ids."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        pieces = []
        for token in filter(self._vocabulary.is_special_token, tokens):
            before, _, text = text.partition(self._tokenizer.decode([token]))
            pieces += [json.dumps(before) if before else "", f"<[{token}]>"]
        return " ".join([*pieces, json.dumps(text) if text else ""]).strip()

    def text_until(self, marker: str) -> str:
        spelling = self.marker(marker)
        if "<[" in spelling:
            return f"{self._text_without(marker)}? {spelling}"
        return self.rule(f"until{len(self._rules)}[lazy]", f"{_ANY_TEXT} {spelling}")

    def text_or_text_until(self, marker: str, *, then: str) -> list[str]:
        spelling = self.marker(marker)
        text = self._text_without(marker)
        if "<[" in spelling:
            return [f"{text}? ({spelling} {then})?"]
        return [f"{text}?", f"{self.text_until(marker)} {then}"]

    def _text_without(self, marker: str) -> str:
        """The transcriber reads text, so ordinary tokens must not spell the marker either."""
        pattern = re.sub(r"\W", lambda match: rf"\x{{{ord(match[0]):x}}}", marker)
        return self.rule(f"TEXT{len(self._rules)}", f"/(?s:.+)/ & ~/(?s:.*){pattern}(?s:.*)/")
