"""The real HTTP front over a scripted backend, with the vendors' clients pointed at it."""

import contextlib
import json

import anthropic
import httpx
import ollama
import openai

from servicer.config import parse_config
from servicer.protocol.backend import EngineOutput
from tests.support.scripted import ScriptedBackend
from tests.support.standalone import running_standalone
from tests.support.text_models import text_model
from tests.support.tiny_models import EOS


class Api:
    """The clients check every reply and event against their SDK's types."""

    def __init__(self, server):
        self.server, self.service, self.backend = server, server.service, server.service.backend
        strict = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{server.url}/v1", **strict)
        self.anthropic = anthropic.Anthropic(base_url=server.url, **strict)
        self.ollama = ollama.Client(server.url, trust_env=False)
        self.http = httpx.Client(base_url=server.url, timeout=60, trust_env=False)
        self.tokenizer = server.run(self.service.registry.get(None)).optional_tokenizer

    def script(self, *items, chunk=3):
        """Play the items and then EOS. Text goes out a few tokens at a time."""
        self.backend.requests.clear()
        self.backend.script = self.scripted(*items, chunk=chunk)

    def scripted(self, *items, chunk=3):
        script = []
        for item in items:
            if isinstance(item, str):
                tokens = self.tokenizer.encode(item)
                script += [tokens[i : i + chunk] for i in range(0, len(tokens), chunk)]
            else:
                script.append(item)
        return [*script, [EOS], EngineOutput(finish="length")]

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self.backend.requests[-1].prompt)

    def events(self, path, **body):
        """The data of each event of a stream, unread by any SDK."""
        response = self.http.post(path, json={**body, "stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        data = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
        return [item if item == "[DONE]" else json.loads(item) for item in data]


def websocket_status(url):
    upgrade = {
        "connection": "Upgrade",
        "upgrade": "websocket",
        "sec-websocket-version": "13",
        "sec-websocket-key": "A" * 22 + "==",
    }
    return httpx.get(f"{url}/v1/responses", headers=upgrade, trust_env=False).status_code


@contextlib.contextmanager
def serving(config, backend=None):
    with running_standalone(parse_config(config), backend=backend) as server:
        api = Api(server)
        with api.openai, api.anthropic, api.ollama, api.http:
            yield api


def scripted_api(served=None, **settings):
    model = {"model": str((served or text_model()).facts.folder), "name": "tiny"}
    return serving({"models": [model], **settings}, ScriptedBackend())
