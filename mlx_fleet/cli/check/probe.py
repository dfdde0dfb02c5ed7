"""One model of the fleet, as the trials call it."""

import time
from dataclasses import dataclass
from typing import Any, Literal

import httpx

from mlx_fleet.cli.terminal.http_client import TIMEOUT_S, call

Json = dict[str, Any]
# A model may have to be loaded first.
PATIENCE_S = 600


@dataclass(frozen=True, slots=True)
class Verdict:
    # A warning may be the model's own doing, and a failure is not.
    level: Literal["ok", "warn", "fail", "skip"]
    # It never quotes an answer.
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Answer:
    message: Json
    finish: str
    usage: Json
    seconds: float

    @property
    def text(self) -> str:
        return str(self.message["content"] or "")


@dataclass(frozen=True, slots=True)
class Probe:
    client: httpx.Client
    model: str

    def post(self, path: str, **fields: Any) -> Json:
        body, timeout = {"model": self.model, **fields}, httpx.Timeout(TIMEOUT_S, read=PATIENCE_S)
        with call(self.client, "POST", path, json=body, timeout=timeout) as response:
            response.read()
            return dict(response.json())

    def ask(self, *turns: str | list[Json] | Json, **fields: Any) -> Answer:
        """A turn that is no message is the user's content. It is greedy, and thinks if it must."""
        messages = [t if isinstance(t, dict) else {"role": "user", "content": t} for t in turns]
        usual = {"temperature": 0, "reasoning_effort": "none", "thinking_token_budget": 128}
        started = time.monotonic()
        reply = self.post(
            "v1/chat/completions", messages=messages, **{"max_tokens": 256, **usual, **fields}
        )
        (choice,) = reply["choices"]
        seconds = time.monotonic() - started
        return Answer(choice["message"], choice["finish_reason"], reply["usage"], seconds)
