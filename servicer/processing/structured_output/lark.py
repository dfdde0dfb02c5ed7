"""Puts an llguidance grammar together from rules, markup and JSON schemas."""

import json
import re
from typing import Any

from llguidance import regex_to_lark

from servicer.models.tokenizer import Tokenizer, well_formed
from servicer.processing.fields import Json
from servicer.protocol import limits

ANY_TEXT = "/(?s:.*)/"
SOME_TEXT = "/(?s:.+)/"
# Free white space lets a weak model write nothing else until it runs out of tokens.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Lark:
    """Each method returns an expression for use in a rule."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Any) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._rules = {"SPACE": r"/[ \n]{1,2}/"}
        # Each schema is a grammar of its own, so that its $ref paths start at its own root.
        self._schemas: dict[str, Json] = {}
        self._bytes = 0
        self._spellings: dict[str, list[str]] = {}

    def grammar(self, start: str) -> str:
        rules = "\n".join(
            f"{name}: {body}" for name, body in {"start": start, **self._rules}.items()
        )
        return json.dumps({"grammars": [{"lark_grammar": rules}, *self._schemas.values()]})

    def rule(self, body: str, *, name: str = "") -> str:
        """A `name` that an earlier call returned is defined anew, which allows recursion."""
        self._count(len(body) + 16)
        name = name or f"rule{len(self._rules)}"
        self._rules[name] = body
        return name.partition("[")[0]

    def either(self, *choices: str) -> str:
        return self.rule(" | ".join(choices))

    def json(self, schema: Json) -> str:
        schema = {**schema, "x-guidance": _COMPACT}
        if (key := json.dumps(schema)) not in self._schemas:
            self._count(len(key))
            self._schemas[key] = {"name": f"schema{len(self._schemas)}", "json_schema": schema}
        return f"@{self._schemas[key]['name']}"

    def regex(self, pattern: str) -> str:
        """As in vLLM, the classes of digits and words are ASCII."""
        return self._terminal(f"/{regex_to_lark(well_formed(pattern), 'dw')}/")

    def literal(self, text: str) -> str:
        return " ".join(self._spelling(text))

    def markup(self, text: str) -> str:
        """Like a literal, but the model may write other white space where this has a new line."""
        return " SPACE? ".join(map(self.literal, text.split("\n")))

    def text_then(self, text: str, closer: str, *, without: str = "") -> str:
        """Text that matches the terminal `text` and does not hold `without`, and then `closer`."""
        first, *rest = self._spelling(closer)
        clear = self.text_without(without or closer, text=text)
        if first.startswith("<["):
            return " ".join([clear, first, *rest])
        # One terminal, because the lexer does not go back when text turns out to be a marker.
        return " ".join([self._terminal(f"{clear} {first}"), *rest])

    def text_without(self, *markers: str, text: str = SOME_TEXT) -> str:
        """The transcriber reads text, so ordinary tokens must not spell a marker either."""
        holding = (f"~/(?s:.*){escaped(marker)}(?s:.*)/" for marker in markers)
        return self._terminal(" & ".join([f"({text})", *holding]))

    def _terminal(self, body: str) -> str:
        return self.rule(body, name=f"TEXT{len(self._rules)}")

    def _spelling(self, text: str) -> list[str]:
        """llguidance never lets text match a special token, so those go by their ids."""
        if text not in self._spellings:
            tokens, pieces, rest = self._tokenizer.encode(text, add_special_tokens=False), [], text
            for token in filter(self._vocabulary.is_special_token, tokens):
                before, _, rest = rest.partition(self._tokenizer.decode([token]))
                pieces += [quoted(before) if before else "", f"<[{token}]>"]
            self._spellings[text] = list(filter(None, [*pieces, quoted(rest) if rest else ""]))
        return self._spellings[text]

    def _count(self, size: int) -> None:
        self._bytes += size
        limits.require_at_most(self._bytes, limits.SCHEMA_BYTES, "bytes of schema")


def quoted(text: str) -> str:
    return json.dumps(text)


def escaped(text: str) -> str:
    """A regular expression for just this text."""
    return re.sub(r"\W", lambda match: rf"\x{{{ord(match[0]):x}}}", text)
