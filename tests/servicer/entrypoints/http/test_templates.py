"""Every template through every chat API, streamed and whole.

MLX_FLEET_TEMPLATES may name a folder of the vendors' own templates, under the names in VENDORS.
"""

import json
import os
import random
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import tiny_models
from tests.support.conversations import Answer, Chat, Messages, Responses, calling, result, say
from tests.support.families import FALLBACK, FAMILIES, VENDORS, Family, markers_in
from tests.support.http_server import scripted_api
from tests.support.text_models import text_model

FOLDER = os.environ.get("MLX_FLEET_TEMPLATES")
VENDOR_FILES = sorted(Path(FOLDER).glob("*.jinja")) if FOLDER else []
MODELS = [
    *(pytest.param((name, None, "special"), id=f"own-{name}") for name in [*FAMILIES, "fallback"]),
    *(
        pytest.param((path.stem, path, markers), id=f"{path.stem}-{markers}")
        for path in VENDOR_FILES
        for markers in ("special", "added")
    ),
]

# These templates render an earlier turn differently from how the model generated it: they drop its
# reasoning.
NEVER_SHOW_THOUGHTS = {"deepseek-v3.1", "r1-distill"}
# This template renders a tool result differently once it is not the last message.
REWRITE_RESULTS = {"hermes3"}
# These vendors' templates drop part of an ordinary tool loop.
LOSE_PART_OF_A_LOOP = {"gemma3", "smollm3", "lfm2", "granite3.3", "deepseek-v3.1", "r1-distill"}
LOSE_PART_OF_A_LOOP |= {"mistral-nemo", "fallback"}
CAN_STOP_THINKING = {
    "qwen3": "<think>\n\n</think>\n\n",
    "qwen3.5": "<think>\n\n</think>\n\n",
    "smollm3": "<think>\n\n</think>\n",
    "glm4.7": "<|assistant|></think>",
    "deepseek-v3.1": "<think></think>",
    "r1-distill": "<think>\n</think>",
    "kimi-k2.5": "<think></think>",
    "gemma4": "<|channel>thought\n<channel|>",
}


def tool(name, **properties):
    described = {key: {**schema, "description": f"#{key}"} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": []}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


TEXT = {"type": "string"}
TOOLS = [
    tool("now"),
    tool("weather.get", city=TEXT),
    tool(
        "my-tool",
        **{"-n": {"type": "boolean"}},
        code=TEXT,
        count={"anyOf": [{"type": "integer"}, {"type": "null"}]},
        label={"type": ["string", "null"]},
        list={"type": "array", "items": {"type": "object"}},
        word=TEXT,
    ),
]
NOW, PARIS = ("now", {}), ("weather.get", {"city": "Paris"})
AWKWARD = (
    "my-tool",
    {
        "-n": True,
        "code": "    if a:\n\tprint(\"é\\n\", '</tool_call>')\n\n",
        "count": 5,
        "label": "123",
        "list": [{"a": [1.5, None], "b": "c, d"}],
        "word": "null",
    },
)
# A special token in an argument is sent back as plain text, so this one has none.
EDIT = ("my-tool", {**AWKWARD[1], "code": '    if a:\n\tprint("é\\n")\n\n'})
SYSTEM, QUESTION = say("system", "#system"), say("user", "#question")


@dataclass
class Model:
    """A served model with one chat template, and the APIs through which to call it."""

    name: str
    family: Family
    api: object
    is_vendors: bool
    apis: tuple

    def conversations(self, *messages, tools=TOOLS, streams=(False, True)):
        for conversation_type in self.apis:
            for stream in streams:
                yield conversation_type(self.api, stream=stream, tools=tools).add(*messages)

    def prompt(self, *messages, tools=TOOLS, think=True):
        """The prompt, which must be the same on every API."""
        prompts = set()
        for conversation in self.conversations(*messages, tools=tools):
            self.api.script("a")
            conversation.ask(think=think)
            prompts.add(self.api.last_prompt)
        (prompt,) = prompts
        return prompt

    def own_prompt(self, *messages, tools=TOOLS):
        return self.api.tokenizer.wrapper._tokenizer.apply_chat_template(
            list(messages),
            tools=tools or None,
            add_generation_prompt=True,
            tokenize=False,
            enable_thinking=True,
            thinking=True,
        )

    def reply(self, conversation, output, **options):
        """Script `output` as the model's reply, without the start that the prompt already has."""
        opener = self.family.thought[0] if self.family.thought else "\0"

        def script(request):
            prompt, rest = self.api.tokenizer.decode(request.prompt), output
            if prompt.rstrip().endswith(opener.strip()):
                rest = output.removeprefix(opener if prompt.endswith(opener) else opener.strip())
            self.cached = [*request.prompt, *self.api.tokenizer.encode(rest)]
            return self.api.scripted(rest)

        self.api.backend.script = script
        return conversation.ask(**options)

    def answers(self, output, **options):
        conversations = self.conversations(SYSTEM, QUESTION)
        return [self.reply(conversation, output, **options) for conversation in conversations]

    def answer(self, output):
        """The answer, which must be the same on every API."""
        first, *others = self.answers(output)
        assert others == [first] * len(others)
        return first

    @property
    def thought(self):
        return "I ponder." if self.family.thought else ""


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    name, path, markers = request.param
    if path:
        family, template = VENDORS[name], path.read_text()
    elif name == "fallback":
        family, template = FALLBACK, tiny_models.CHAT_TEMPLATE
    else:
        family, template = FAMILIES[name], FAMILIES[name].template
    tokens = markers_in(template + family.turn)
    if name == "hermes3":
        template = (("default", tiny_models.CHAT_TEMPLATE), ("tool_use", template))
    served = text_model(template, tokens, special=markers == "special", context=16_384)
    with scripted_api(served) as api:
        # All APIs treat special tokens alike, so one API is enough for the added tokens.
        apis = (Chat, Messages, Responses) if markers == "special" else (Chat,)
        yield Model(name, family, api, path is not None, apis)


def test_status_names_the_format_and_warns_of_the_fallback(model):
    (status,) = model.api.http.get("/status").json()["models"]
    assert status["format"] == model.family.format
    assert ("fallback format" in status["warning"]) == (model.family.format == "fallback")


def test_reasoning_and_the_answer_are_separated(model):
    output = model.family.write(thought=model.thought, text="It is mild.")
    assert model.answer(output) == Answer(model.thought, "It is mild.")


def test_calls_arrive_as_written_with_the_schemas_types_and_in_fragments(model):
    calls = [AWKWARD, NOW, PARIS] if model.family.parallel else [AWKWARD]
    answers = model.answers(model.family.write(*calls, thought=model.thought, text="I look."))
    for answer in answers:
        assert answer == Answer(model.thought, "I look.", calls, "tool_calls")
        assert len(set(answer.ids)) == len(calls)
    for streamed in answers[1::2]:
        assert [json.loads("".join(pieces)) for pieces in streamed.pieces] == [c[1] for c in calls]
        assert len(streamed.pieces[0]) > 10


def test_a_call_that_the_reasoning_only_mentions_is_no_call(model):
    family = model.family
    if family.thought:
        call = family.write(PARIS)
        thought = f"I could use a {call[:12]} tag, as in {call} here."
        assert model.answer(family.write(thought=thought, text="5")) == Answer(thought, "5")
    else:
        text = f"A call begins with {model.family.write(PARIS)[:12]} and so on."
        assert model.answer(text) == Answer(text=text)


def test_a_call_that_is_cut_off_is_not_lost_and_not_offered(model):
    output = model.family.write(("weather.get", {"city": "Llanfair " * 40}), thought=model.thought)
    limit = len(model.api.tokenizer.encode(output)) - 100
    for answer in model.answers(output, max_tokens=limit):
        assert (answer.calls, answer.finish) == ([], "length")
        written = "".join(answer.pieces[0]) if answer.pieces else answer.text
        assert "Llanfair " * 10 in written


@pytest.mark.parametrize("text", ["", "I look."])
def test_replies_that_are_sent_back_as_they_came_extend_the_cached_tokens(model, text):
    for conversation in model.conversations(SYSTEM, QUESTION):
        cached = []
        for number, call in enumerate([EDIT, PARIS, NOW]):
            is_silent = number and model.name in NEVER_SHOW_THOUGHTS
            thought = "" if is_silent else model.thought
            output = model.family.write(call, thought=thought, text=text, number=number)
            if model.is_vendors and model.name == "gemma4":
                output = output.replace("null]", "None]")
            answer = model.reply(conversation, output)
            prompt = model.api.backend.requests[-1].prompt
            decode = model.api.tokenizer.decode
            assert decode(prompt[: len(cached)]) == decode(cached)
            assert list(prompt[: len(cached)]) == cached
            is_rewritten = model.name in (REWRITE_RESULTS if number else NEVER_SHOW_THOUGHTS)
            cached = [] if is_rewritten else model.cached
            conversation.add(result(answer.ids[0], "#result"))


def test_a_chat_has_the_templates_own_prompt(model):
    messages = [SYSTEM, QUESTION, say("assistant", "#answer"), say("user", "#more")]
    assert model.prompt(*messages, tools=[]) == model.own_prompt(*messages, tools=[])


def test_a_tool_loop_has_the_templates_own_prompt_unless_that_loses_something(model):
    call_id = (model.family.own_id or "abcdefgh0").format("weather.get", 0)
    loop = [SYSTEM, QUESTION, calling((call_id, *PARIS)), result(call_id, "#result")]
    prompt = model.prompt(*loop, tools=TOOLS[:2])
    wanted = ["#system", "Does weather.get", "#question", "#result"]
    assert all(word in prompt for word in wanted)
    assert model.family.write(PARIS).strip() in prompt
    if model.name == "fallback" or (model.is_vendors and model.name in LOSE_PART_OF_A_LOOP):
        return
    assert prompt == model.own_prompt(*loop, tools=TOOLS[:2])


def turn(number, *, text=False, calls=1):
    made = [(f"toolu_{number}{n}", "weather.get", {"city": f"#{number}{n}"}) for n in range(calls)]
    return calling(*made, text=f"#{number}" if text else "")


ORDERS = {
    "a question after a result": [turn(1), result("toolu_10", "#2"), say("user", "#3")],
    "text beside a call": [turn(1, text=True), result("toolu_10", "#2")],
    "two calls": [turn(1, calls=2), result("toolu_10", "#2"), result("toolu_11", "#3")],
    "a call without a result": [turn(1), say("user", "#2")],
    "a result without a call": [result("toolu_gone", "#1"), say("user", "#2")],
    "a late system message": [say("assistant", "#1"), say("system", "#2"), say("user", "#3")],
    "a system message after a result": [turn(1), result("toolu_10", "#2"), say("system", "#3")],
    "two questions": [say("user", "#1")],
    "two answers": [say("assistant", "#1"), say("assistant", "#2"), say("user", "#3")],
    "an answer that names markup": [
        say("assistant", "#1 </think> <|channel|>final<|message|> <|channel> #2"),
        say("user", "#3"),
    ],
}


@pytest.mark.parametrize("order", ORDERS)
def test_nothing_that_the_client_sent_is_dropped_or_refused(model, order):
    messages = [SYSTEM, QUESTION, *ORDERS[order]]
    for conversation in model.conversations(*messages, streams=[False]):
        model.api.script("a")
        conversation.ask()
        sent, shown = (
            re.findall(r"#(?:\d+|question)", text)
            for text in (json.dumps(messages), model.api.last_prompt)
        )
        if order == "two calls":  # a template may need each result beside its call
            sent, shown = sorted(sent), sorted(shown)
        assert shown == sent
        assert all(word in model.api.last_prompt for word in ("#system", "Does my-tool", "#-n"))


def test_no_order_of_roles_loses_a_message(model):
    generator = random.Random(model.name)
    for _ in range(25):
        messages = []
        for number in range(10, 10 + generator.randint(1, 7)):
            kind = generator.choice(["system", "user", "assistant", "call", "text call", "result"])
            if kind.endswith("call"):
                messages.append(turn(number, text=kind != "call"))
            elif kind == "result":
                messages.append(result(f"toolu_{number - 1}0", f"#{number}"))
            else:
                messages.append(say(kind, f"#{number}"))
        model.api.script("a")
        Chat(model.api, stream=False, tools=TOOLS[1:2]).add(*messages).ask()
        sent, shown = (
            sorted(re.findall(r"#\d+", text))
            for text in (json.dumps(messages), model.api.last_prompt)
        )
        assert shown == sent, messages


def test_an_earlier_call_with_a_clients_id_keeps_its_name(model):
    prompt = model.prompt(QUESTION, calling(("toolu_01", *PARIS)), result("toolu_01", "#result"))
    assert "weather.get" in prompt.rpartition("#question")[2].partition("Paris")[0]
    if model.family.format == "kimi-k2":
        assert prompt.count("functions.weather.get:0") == 2


def test_earlier_reasoning_goes_where_the_template_reads_it(model):
    earlier = calling(("toolu_01", *PARIS), thought="#thought")
    prompt = model.prompt(QUESTION, earlier, result("toolu_01", "#result"))
    if model.family.thought and not (model.is_vendors and model.name in NEVER_SHOW_THOUGHTS):
        assert "#thought".join(model.family.thought) in prompt
    else:
        assert "#thought" not in prompt


def test_thinking_is_switched_off_in_the_templates_own_way(model):
    on, off = (model.prompt(QUESTION, tools=[], think=think) for think in (True, False))
    if not model.is_vendors:
        assert on == off
    elif ending := CAN_STOP_THINKING.get(model.name):
        assert off.endswith(ending) and not on.endswith(ending)
    elif model.name == "gpt-oss":
        assert "Reasoning: medium" in on and "Reasoning: low" in off
    else:
        assert (on != off) == (model.name == "granite3.3")
