"""Builds an llguidance grammar, in Lark syntax, from rules, markup and JSON schemas."""

import json
import re
from typing import Any

from llguidance import regex_to_lark

from servicer.models.tokenizer import Tokenizer, well_formed
from servicer.processing.fields import Json
from servicer.protocol import limits

ANY_TEXT = "/(?s:.*)/"
SOME_TEXT = "/(?s:.+)/"
# Unlimited white space would let a weak model write nothing else until it runs out of tokens.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class LarkBuilder:
    """Collects the rules of one grammar. Each method but `grammar` returns an expression."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Any) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._rules = {"SPACE": r"/[ \n]{1,2}/"}
        # Each schema is a grammar of its own, so that its $ref paths start at its own root.
        self._schemas: dict[str, Json] = {}
        self._bytes = 0
        self._symbol_cache: dict[str, list[str]] = {}

    def grammar(self, start: str) -> str:
        """Return the finished grammar as llguidance's JSON, with `start` as its start rule."""
        rules = "\n".join(
            f"{name}: {body}" for name, body in {"start": start, **self._rules}.items()
        )
        return json.dumps({"grammars": [{"lark_grammar": rules}, *self._schemas.values()]})

    def rule(self, body: str, *, name: str = "") -> str:
        """Define a rule and return its name.

        Passing a `name` that an earlier call returned redefines that rule, which allows recursion.
        """
        self._add_size(len(body) + 16)
        name = name or f"rule{len(self._rules)}"
        self._rules[name] = body
        return name.partition("[")[0]

    def either(self, *choices: str) -> str:
        return self.rule(" | ".join(choices))

    def json(self, schema: Json) -> str:
        schema = {**schema, "x-guidance": _COMPACT}
        if (key := json.dumps(schema)) not in self._schemas:
            self._add_size(len(key))
            self._schemas[key] = {"name": f"schema{len(self._schemas)}", "json_schema": schema}
        return f"@{self._schemas[key]['name']}"

    def regex(self, pattern: str) -> str:
        """Match a client's regex. As in vLLM, the digit and word classes are ASCII."""
        return self._terminal(f"/{regex_to_lark(well_formed(pattern), 'dw')}/")

    def literal(self, text: str) -> str:
        return " ".join(self._symbols(text))

    def markup(self, text: str) -> str:
        """Like `literal`, but the model may write other white space, or none, at each newline."""
        parts = re.split(r"(\n *)", text)
        parts[0::2] = map(self.literal, parts[0::2])
        parts[1::2] = [
            "SPACE?" if gap == "\n" else f"({quoted(gap)} | SPACE)?" for gap in parts[1::2]
        ]
        return " ".join(parts)

    def text_then(self, text: str, closer: str, *, without: str = "") -> str:
        """Match the terminal `text` and then `closer`.

        The text may not contain `without`, which defaults to `closer`.
        """
        first, *rest = self._symbols(closer)
        body = self.text_without(without or closer, text=text)
        if first.startswith("<["):
            return " ".join([body, first, *rest])
        # One terminal, because the lexer does not backtrack when text turns out to be a marker.
        return " ".join([self._terminal(f"{body} {first}"), *rest])

    def text_without(self, *markers: str, text: str = SOME_TEXT) -> str:
        """Match the terminal `text` where it contains none of the markers.

        The output parser reads text, so ordinary tokens must not spell a marker either.
        """
        exclusions = (f"~/(?s:.*){escaped(marker)}(?s:.*)/" for marker in markers)
        return self._terminal(" & ".join([f"({text})", *exclusions]))

    def _terminal(self, body: str) -> str:
        return self.rule(body, name=f"TEXT{len(self._rules)}")

    def _symbols(self, text: str) -> list[str]:
        """Split a text into quoted literals and special token ids.

        llguidance never matches a literal against a special token.
        """
        if text not in self._symbol_cache:
            tokens = self._tokenizer.encode(text, add_special_tokens=False)
            symbols = []
            rest = text
            for token in filter(self._vocabulary.is_special_token, tokens):
                before, _, rest = rest.partition(self._tokenizer.decode([token]))
                if before:
                    symbols.append(quoted(before))
                symbols.append(f"<[{token}]>")
            if rest:
                symbols.append(quoted(rest))
            self._symbol_cache[text] = symbols
        return self._symbol_cache[text]

    def _add_size(self, size: int) -> None:
        self._bytes += size
        limits.require_at_most(self._bytes, limits.SCHEMA_BYTES, "bytes of schema")


def quoted(text: str) -> str:
    return json.dumps(text)


def escaped(text: str) -> str:
    """Return a regular expression that matches exactly this text."""
    return re.sub(r"\W", lambda match: rf"\x{{{ord(match[0]):x}}}", text)
