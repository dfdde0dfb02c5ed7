"""A small chat template for each tool call syntax of each model family.

The templates are written independently of `servicer/processing/formats/families.py`. The tests also
render a family's `turn` to produce that family's model output.
"""

import functools
import json
import re
from dataclasses import dataclass, replace

import jinja2

# `m` is the message, `c` a call's function, and `k` and `v` an argument.
_CALLS = "{% for call in m.tool_calls %}{% set c = call.function %}"
_EACH = "{% for k, v in c.arguments.items() %}"
_END = "{% endfor %}"
_JSON = "{{ c.arguments | tojson }}"
_OBJECT = '{"name": {{ c.name | tojson }}, "arguments": ' + _JSON + "}"
_RAW = "{{ v if v is string else v | tojson }}"
_PYTHON_LITERALS = "{{ v if v is string or v is boolean or v is none else v | tojson }}"
_TYPE = (
    "{{ 'string' if v is string else 'boolean' if v is boolean else 'null' if v is none "
    "else 'number' if v is number else 'object' if v is mapping else 'array' }}"
)
_QUOTED = (
    "{% macro value(v, q) %}{% if v is string %}{{ q + v + q }}"
    "{% elif v is mapping %}{{ '{' }}{% for k, item in v | dictsort %}"
    "{{ k }}:{{ value(item, q) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for item in v %}"
    "{{ value(item, q) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_M3 = "]<]minimax[>["
_ELEMENTS = (
    "{% macro tag(k, v) %}" + _M3 + "<{{ k }}>{% if v is mapping %}"
    "{% for key, item in v.items() %}{{ tag(key, item) }}{% endfor %}"
    "{% elif v is sequence and v is not string %}"
    "{% for item in v %}{{ tag('item', item) }}{% endfor %}"
    "{% else %}" + _RAW + "{% endif %}" + _M3 + "</{{ k }}>{% endmacro %}"
)


def _each(call, between="", opening="", closing=""):
    separator = "{{ '' if loop.last else " + json.dumps(between) + " }}"
    return f"{opening}{_CALLS}{call}{separator}{_END}{closing}"


def _invokes(start, end, prefix="", attribute=""):
    parameter = f'<{prefix}parameter name="{{{{ k }}}}"{attribute}>{_RAW}</{prefix}parameter>\n'
    call = f'<{prefix}invoke name="{{{{ c.name }}}}">\n{_EACH}{parameter}{_END}</{prefix}invoke>\n'
    return _each(call, "", f"{start}\n", end)


def _keys(prefix, gap):
    pair = f"<{prefix}arg_key>{{{{ k }}}}</{prefix}arg_key>{gap}"
    pair += f"<{prefix}arg_value>{_RAW}</{prefix}arg_value>{gap}"
    call = f"<{prefix}tool_call>{{{{ c.name }}}}{gap}{_EACH}{pair}{_END}</{prefix}tool_call>"
    return _each(call, gap)


def _function(marker, pad):
    parameter = f"<parameter={{{{ k }}}}>{pad}{_PYTHON_LITERALS}{pad}</parameter>\n"
    call = f"<{marker}>\n<function={{{{ c.name }}}}>\n{_EACH}{parameter}{_END}</function>\n"
    return _each(f"{call}</{marker}>", "\n")


def _gemma(start, end, quote):
    return _each(f"{start}call:{{{{ c.name }}}}{{{{ value(c.arguments, '{quote}') }}}}{end}")


@dataclass(frozen=True)
class Family:
    """The markup of one model family, from which its test template and output are built."""

    format: str
    # Jinja source that renders a message's tool calls.
    calls: str
    # The markup before and after reasoning.
    thought: tuple[str, str] | None = None
    # The markup around text that precedes tool calls, and the markup before any other text.
    preamble: tuple[str, str] = ("", "")
    answer: str = ""
    # The format of the id that the model itself gives a call, from the tool's name and the call's
    # number.
    own_id: str = ""
    parallel: bool = True
    # Whether strings have escape sequences, so that a value may hold any markup.
    escapes: bool = True
    # The markup that opens an assistant's turn, if it is not the default.
    header: str = ""
    # The markup after the answer.
    after_answer: str = ""

    @property
    def turn(self):
        """The Jinja source of one assistant turn."""
        opener, closer = self.thought or ("", "")
        thought = opener + "{{ m.reasoning_content }}" + closer if self.thought else ""
        before, after = self.preamble
        source = (
            f"{_QUOTED}{{% if m.reasoning_content %}}{thought}{{% endif %}}{{% if m.tool_calls %}}"
            f"{{% if m.content %}}{before}{{{{ m.content }}}}{after}{{% endif %}}{self.calls}"
            f"{{% else %}}{self.answer}{{{{ m.content }}}}{self.after_answer}{{% endif %}}"
        )
        return source.replace("\n", "{{ '\\n' }}")

    @property
    def template(self):
        """The Jinja source of the whole chat template."""
        header = "<|start|>assistant" if self.answer else "<|im_start|>assistant{{ '\\n' }}"
        header = self.header or header
        return (
            "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
            "{% for m in messages %}{% if m.role == 'assistant' %}"
            f"{header}{self.turn}"
            "{% else %}<|im_start|>{{ m.role }} {{ m.tool_call_id }} {{ m.content }}{% endif %}"
            f"<|im_end|>{{% endfor %}}{{% if add_generation_prompt %}}{header}{{% endif %}}"
        )

    def write(self, *calls, thought="", text="", number=0):
        """Render a reply as the model would write it. Each call is a name and its arguments."""
        tool_calls = [
            {"id": self.own_id.format(name, n), "function": {"name": name, "arguments": arguments}}
            for n, (name, arguments) in enumerate(calls, number)
        ]
        message = {"content": text, "reasoning_content": thought, "tool_calls": tool_calls}
        return _compiled(self.turn).render(m=message)


@functools.cache
def _compiled(source):
    environment = jinja2.Environment()
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.from_string(source)


def markers_in(text):
    """Return each marker in the text that a vendor might have made an added token."""
    tags = r"<\|[\w\"]+\|?>|<\w+\|>|</?｜[^<>]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|<(?:start|end)_\w+>"
    names = r"</?(?:\w+[:_])?(?:think|tool_call|arg_key|arg_value|tool_response)>|<escape>"
    return tuple(dict.fromkeys(re.findall(rf"{tags}|{names}|<ctrl\d+>|{re.escape(_M3)}", text)))


_THINK, _SPACED = ("<think>", "</think>"), ("<think>\n", "\n</think>\n\n")
_NEXT = "<|start|>assistant"
_NINE_CHARACTER_ID = "abcdefgh{1}"
_HERMES = Family(
    "hermes", _each(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n"), _SPACED, ("", "\n")
)
_GPT_OSS = Family(
    "gpt-oss",
    _each(" to=functions.{{ c.name }}<|channel|>commentary json<|message|>" + _JSON),
    ("<|channel|>analysis<|message|>", f"<|end|>{_NEXT}"),
    ("<|channel|>commentary<|message|>", f"<|end|>{_NEXT}"),
    "<|channel|>final<|message|>",
    parallel=False,
)
_MISTRAL = Family("mistral", _each("[TOOL_CALLS]{{ c.name }}[ARGS]" + _JSON))


def _deepseek(call, between):
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    calls = _each(call, between, "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
    return Family("deepseek", calls, _THINK)


def _raw(*args, **options):
    """Return a family whose strings have no escape sequences."""
    return Family(*args, **options, escapes=False)


FAMILIES = {
    "hermes": _HERMES,
    "qwen-xml": _raw("qwen-xml", _function("tool_call", "\n"), _SPACED, ("", "\n\n")),
    "seed-oss": _raw(
        "seed-oss", _function("seed:tool_call", ""), ("<seed:think>", "</seed:think>")
    ),
    "gpt-oss": _GPT_OSS,
    "gemma-4": _raw(
        "gemma-4",
        _gemma("<|tool_call>", "<tool_call|>", '<|"|>'),
        ("<|channel>thought\n", "\n<channel|>"),
    ),
    "function-gemma": _raw(
        "function-gemma", _gemma("<start_function_call>", "<end_function_call>", "<escape>")
    ),
    "llama-3": Family(
        "llama-3",
        _each(_OBJECT.replace('"arguments"', '"parameters"'), "; "),
        preamble=("", "<|python_tag|>"),
    ),
    "mistral-args": replace(_MISTRAL, thought=("[THINK]", "[/THINK]")),
    "mistral-id": Family(
        "mistral",
        _each("[TOOL_CALLS]{{ c.name }}[CALL_ID]{{ call.id }}[ARGS]" + _JSON),
        own_id=_NINE_CHARACTER_ID,
    ),
    "mistral-list": Family(
        "mistral",
        _each(_OBJECT[:-1] + ', "id": "{{ call.id }}"}', ", ", "[TOOL_CALLS][", "]"),
        own_id=_NINE_CHARACTER_ID,
    ),
    "glm": _raw("glm", _keys("", ""), _THINK),
    "glm-lines": _raw("glm", _keys("", "\n"), _THINK, ("", "\n")),
    "longcat": _raw("longcat", _keys("longcat_", "\n"), ("<longcat_think>", "</longcat_think>")),
    "deepseek": _deepseek("{{ c.name }}<｜tool▁sep｜>" + _JSON, ""),
    "deepseek-fenced": _deepseek(
        "function<｜tool▁sep｜>{{ c.name }}\n```json\n" + _JSON + "\n```", "\n"
    ),
    "deepseek-dsml": _raw(
        "deepseek-dsml",
        _invokes(
            "<｜DSML｜function_calls>",
            "</｜DSML｜function_calls>",
            "｜DSML｜",
            ' string="{{ (v is string) | tojson }}"',
        ),
        _THINK,
        ("", "\n\n"),
    ),
    "deepseek-dsml-spaced": _raw(
        "deepseek-dsml",
        _invokes(
            "<｜DSML｜ calls>",
            "</｜DSML｜ calls>",
            "｜DSML｜ ",
            ' string="{{ (v is string) | tojson }}"',
        ),
        _THINK,
        ("", "\n\n"),
    ),
    "kimi-k2": Family(
        "kimi-k2",
        _each(
            "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
            + _JSON
            + "<|tool_call_end|>",
            "",
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
        ),
        _THINK,
        own_id="functions.{0}:{1}",
    ),
    "kimi-k3": _raw(
        "kimi-k3",
        _each(
            '<|open|>call tool="{{ c.name }}" index="{{ loop.index }}"<|sep|>'
            f'{_EACH}<|open|>argument key="{{{{ k }}}}" type="{_TYPE}"<|sep|>{_RAW}'
            f"<|close|>argument<|sep|>{_END}<|close|>call<|sep|>",
            "",
            "<|open|>tools<|sep|>",
            "<|close|>tools<|sep|>",
        ),
        ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        ("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
    ),
    "minimax": _raw("minimax", _invokes("<minimax:tool_call>", "</minimax:tool_call>"), _SPACED),
    "minimax-m3": _raw(
        "minimax-m3",
        _each(
            _M3
            + '<invoke name="{{ c.name }}">'
            + _EACH
            + "{{ tag(k, v) }}"
            + f"{_END}{_M3}</invoke>\n",
            "",
            f"{_ELEMENTS}{_M3}<tool_call>\n",
            f"{_M3}</tool_call>",
        ),
        ("<mm:think>", "</mm:think>"),
    ),
    "cohere": Family(
        "cohere",
        _each(
            '    {"tool_call_id": "{{ loop.index0 }}", "tool_name": {{ c.name | tojson }}, '
            f'"parameters": {_JSON}}}',
            ",\n",
            "<|START_ACTION|>[\n",
            "\n]<|END_ACTION|>",
        ),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
    ),
    "ergo": Family("ergo", _each(f"<ctrl3>{_OBJECT}<ctrl4>")),
    "inkling": Family(
        "inkling",
        _each(
            '{{ c.name }}<|content_invoke_tool_json|>{"name":{{ c.name | tojson }},'
            f'"args":{_JSON}}}<|end_message|>',
            "<|message_model|>",
        ),
        ("<|content_thinking|>", "<|end_message|><|message_model|>"),
        ("<|content_text|>", "<|end_message|><|message_model|>"),
        "<|content_text|>",
        header="<|message_model|>",
        after_answer="<|end_message|>",
    ),
    "lfm2": Family(
        "lfm2",
        _each(
            "{{ c.name }}("
            + _EACH
            + "{{ k }}={{ v if v is boolean or v is none else v | tojson }}"
            + "{{ '' if loop.last else ', ' }}{% endfor %})",
            ", ",
            "<|tool_call_start|>[",
            "]<|tool_call_end|>",
        ),
    ),
    "granite-3": Family("granite-3", _each(_OBJECT, ", ", "<|tool_call|>[", "]"), _THINK),
    "nemotron": Family("nemotron", _each(_OBJECT, ", ", "<TOOLCALL>[", "]</TOOLCALL>"), _THINK),
    "minicpm": _raw(
        "minicpm",
        _each(
            '<function name="{{ c.name }}">'
            + _EACH
            + "<param name=\"{{ k }}\">{% if v is string and ('<' in v or '&' in v) %}"
            + "<![CDATA[{{ v }}]]>{% else %}"
            + _RAW
            + "{% endif %}</param>{% endfor %}</function>",
            "\n",
        ),
        _THINK,
    ),
    "muse": _raw(
        "muse",
        _invokes(
            " to={{ m.tool_calls[0].function.name }}<|message|><atem:function_calls>",
            "</atem:function_calls>",
            "atem:",
        ),
        (" to=self<|message|>", f"<|eom|>{_NEXT}"),
        (" to=commentary<|message|>", f"<|eom|>{_NEXT}"),
        " to=user<|message|>",
        parallel=False,
    ),
}
FALLBACK = replace(_HERMES, format="fallback", thought=None)

# The family that writes the model's output, for each vendor's real chat template.
VENDORS = {
    "qwen2.5": replace(_HERMES, thought=None),
    "qwen3": _HERMES,
    "qwen3-2507": replace(_HERMES, thought=None),
    "hermes3": replace(_HERMES, thought=None),
    "qwen3-coder": replace(FAMILIES["qwen-xml"], thought=None),
    "qwen3.5": FAMILIES["qwen-xml"],
    "gpt-oss": _GPT_OSS,
    "gemma3": FALLBACK,
    "gemma4": FAMILIES["gemma-4"],
    "llama3.1": replace(FAMILIES["llama-3"], parallel=False),
    "mistral-nemo": FAMILIES["mistral-list"],
    "mistral-small3.2": FAMILIES["mistral-id"],
    "ministral3": FAMILIES["mistral-args"],
    "glm4.7": FAMILIES["glm"],
    "deepseek-v3.1": FAMILIES["deepseek"],
    "r1-distill": FAMILIES["deepseek-fenced"],
    "lfm2": FAMILIES["lfm2"],
    "smollm3": replace(FALLBACK, thought=("<think>\n", "\n</think>\n")),
    "granite3.3": FAMILIES["granite-3"],
    "kimi-k2.5": FAMILIES["kimi-k2"],
    "minimax-m2": FAMILIES["minimax"],
}
