"""Runs one conversation through any of the three chat APIs, using the vendors' SDKs."""

import json
from dataclasses import dataclass, field


@dataclass
class Answer:
    """One reply, in a form that is the same for every API."""

    thought: str = ""
    text: str = ""
    # The name and the arguments of each call that the API reported as complete.
    calls: list = field(default_factory=list)
    finish: str = "stop"
    ids: list = field(default_factory=list, compare=False)
    # The argument fragments of each call that a stream began.
    pieces: list = field(default_factory=list, compare=False)

    def add_call(self, call_id, name, arguments):
        self.ids.append(call_id)
        self.calls.append((name, arguments))


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*calls, text="", thought=""):
    """Return an earlier assistant turn with tool calls. Each is an id, a name and arguments."""
    tool_calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in calls
    ]
    reasoning = {"reasoning_content": thought} if thought else {}
    return say("assistant", text, tool_calls=tool_calls, **reasoning)


def result(call_id, content):
    return say("tool", content, tool_call_id=call_id)


class Conversation:
    """A conversation's history, in the form of one API.

    `add` appends messages that are given in the form that chat templates take. A subclass's `ask`
    requests a reply, appends it unchanged, and returns it as an Answer.
    """

    def __init__(self, api, *, stream, tools=()):
        self.api = api
        self.stream = stream
        self.tools = list(tools)
        self.items = []

    def add(self, *messages):
        for message in messages:
            self.items += self._items(message)
        return self


class Chat(Conversation):
    """A conversation through OpenAI's Chat Completions API."""

    def _items(self, message):
        calls = [
            {
                **call,
                "function": {
                    **call["function"],
                    "arguments": _json_text(call["function"]["arguments"]),
                },
            }
            for call in message.get("tool_calls", ())
        ]
        return [{**message, "tool_calls": calls} if calls else message]

    def ask(self, *, think=True, max_tokens=None):
        reply = self.api.openai.chat.completions.create(
            model="tiny",
            messages=self.items,
            stream=self.stream,
            max_tokens=max_tokens,
            reasoning_effort="medium" if think else "none",
            tools=self.tools,
        )
        answer = Answer()
        if self.stream:
            message, finish = self._collect_stream(reply, answer.pieces)
        else:
            message, finish = reply.choices[0].message.to_dict(), reply.choices[0].finish_reason
        self.items.append(message)
        answer.thought = message["reasoning_content"] or ""
        answer.text = message["content"] or ""
        answer.finish = finish
        for call in message.get("tool_calls", ()):
            if (arguments := _parsed(call["function"]["arguments"])) is not None:
                answer.add_call(call["id"], call["function"]["name"], arguments)
        return answer

    def _collect_stream(self, chunks, fragments):
        message = say("assistant", "", reasoning_content="", tool_calls=[])
        for chunk in chunks:
            delta = chunk.choices[0].delta.to_dict()
            for key in ("content", "reasoning_content"):
                message[key] += delta.get(key) or ""
            for call in delta.get("tool_calls", ()):
                if call["index"] == len(fragments):
                    assert call["function"]["name"] and call["function"]["arguments"] == ""
                    message["tool_calls"].append(call)
                    fragments.append([])
                else:
                    fragments[call["index"]].append(call["function"]["arguments"])
        for call, arguments in zip(message["tool_calls"], fragments, strict=True):
            call["function"]["arguments"] = "".join(arguments)
        return message, chunk.choices[0].finish_reason


class Messages(Conversation):
    """A conversation through Anthropic's Messages API."""

    def _items(self, message):
        if message["role"] == "tool":
            block = {"tool_use_id": message["tool_call_id"], "content": message["content"]}
            return [say("user", [{"type": "tool_result", **block}])]
        blocks = []
        if reasoning := message.get("reasoning_content"):
            blocks.append({"type": "thinking", "thinking": reasoning, "signature": "a"})
        if message["content"]:
            blocks.append({"type": "text", "text": message["content"]})
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        return [say(message["role"], blocks)]

    def ask(self, *, think=True, max_tokens=4000):
        functions = [tool["function"] for tool in self.tools]
        request = {
            "model": "tiny",
            "messages": self.items,
            "max_tokens": max_tokens,
            "thinking": {"type": "adaptive" if think else "disabled"},
            "tools": [
                {
                    "name": f["name"],
                    "description": f["description"],
                    "input_schema": f["parameters"],
                }
                for f in functions
            ],
        }
        answer = Answer()
        unfinished = set()
        if self.stream:
            with self.api.anthropic.messages.stream(**request) as events:
                for event in events:
                    if event.type == "content_block_start":
                        unfinished.add(event.index)
                        if event.content_block.type == "tool_use":
                            answer.pieces.append([])
                    elif event.type == "content_block_stop":
                        unfinished.remove(event.index)
                    elif event.type == "input_json":
                        answer.pieces[-1].append(event.partial_json)
                message = events.get_final_message()
        else:
            message = self.api.anthropic.messages.create(**request)
        self.items.append(say("assistant", [block.to_dict() for block in message.content]))
        reasons = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}
        answer.finish = reasons[message.stop_reason]
        for index, block in enumerate(message.content):
            answer.thought += getattr(block, "thinking", "")
            answer.text += getattr(block, "text", "")
            if block.type == "tool_use" and index not in unfinished:
                answer.add_call(block.id, block.name, block.input)
        return answer


class Responses(Conversation):
    """A conversation through OpenAI's Responses API."""

    def _items(self, message):
        if message["role"] == "tool":
            output = {"call_id": message["tool_call_id"], "output": message["content"]}
            return [{"type": "function_call_output", **output}]
        items = []
        if reasoning := message.get("reasoning_content"):
            content = [{"type": "reasoning_text", "text": reasoning}]
            items.append({"type": "reasoning", "content": content})
        if message["content"]:
            items.append(say(message["role"], message["content"]))
        for call in message.get("tool_calls", ()):
            function = {**call["function"], "arguments": _json_text(call["function"]["arguments"])}
            items.append({"type": "function_call", "call_id": call["id"], **function})
        return items

    def ask(self, *, think=True, max_tokens=None):
        reply = self.api.openai.responses.create(
            model="tiny",
            input=self.items,
            stream=self.stream,
            max_output_tokens=max_tokens,
            reasoning={"effort": "medium" if think else "none"},
            tools=[{"type": "function", **tool["function"]} for tool in self.tools],
        )
        answer = Answer()
        response = self._collect_stream(reply, answer.pieces) if self.stream else reply
        self.items += [item.to_dict() for item in response.output]
        for item in response.output:
            if item.type == "reasoning":
                answer.thought += item.content[0].text
            elif item.type == "function_call" and item.status == "completed":
                answer.add_call(item.call_id, item.name, json.loads(item.arguments))
        answer.text = response.output_text
        ended = "tool_calls" if answer.calls else "stop"
        answer.finish = ended if response.status == "completed" else "length"
        return answer

    def _collect_stream(self, events, fragments):
        for event in events:
            if event.type == "response.output_item.added" and event.item.type == "function_call":
                assert event.item.name and event.item.arguments == ""
                fragments.append([])
            elif event.type == "response.function_call_arguments.delta":
                fragments[-1].append(event.delta)
        return event.response


def _json_text(arguments):
    return json.dumps(arguments)


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None
