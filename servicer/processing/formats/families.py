"""The families. Each syntax of a family is read, and the one that its template writes is enforced.

A template is matched to the first family that reads its calls back. docs/models.md has the table.
"""

from dataclasses import replace

from servicer.processing.formats.format import Bracketed, Channels, Format, Ids, Syntax, Tagged
from servicer.processing.structured_output.schema_reading import ANY_TYPE

_OBJECT = '{"name": "$name", "arguments": $arguments}'
_THINKING = {True: {"thinking": True}, False: {"thinking": False}}
_PYTHON = Bracketed("()", assign="=", bare_keys=True, python_words=True)


def _list(start: str, end: str = "", call: str = _OBJECT) -> Syntax:
    return Syntax(start, call, f"]{end}", opening="[", between=", ", shared=True)


def _python_list(start: str, end: str) -> Syntax:
    return replace(_list(start, end, "$name$arguments"), arguments=_PYTHON)


def _keys_and_values(prefix: str, gap: str) -> Syntax:
    key, value = f"{prefix}arg_key>", f"{prefix}arg_value>"
    arguments = Tagged(f"<{key}$key</{key}{gap}<{value}", f"</{value}", after=gap)
    start, end = f"<{prefix}tool_call>", f"</{prefix}tool_call>"
    return Syntax(start, f"$name{gap}$arguments", end, arguments, between=gap)


def _invokes(start: str, end: str, prefix: str = "", attributes: str = "") -> Syntax:
    call = f'<{prefix}invoke name="$name">\n$arguments</{prefix}invoke>\n'
    types = {kind: str(kind == "string").lower() for kind in ANY_TYPE}
    opening, closing = f'<{prefix}parameter name="$key"{attributes}>', f"</{prefix}parameter>"
    arguments = Tagged(opening, closing, after="\n", types=types)
    return Syntax(start, call, end, arguments, opening="\n", shared=True)


def _gemma(start: str, end: str, quote: str) -> Syntax:
    arguments = Bracketed("{}", ",", ":", bare_keys=True, raw_quote=quote, sorted_keys=True)
    return Syntax(start, "call:$name$arguments", end, arguments)


HERMES = Format(
    "hermes",
    (Syntax("<tool_call>", f"\n{_OBJECT}\n", "</tool_call>", between="\n"),),
    signs=("<tool_call>",),
    before_calls="$text\n",
)
# For a model of no known family. Its tools and calls are written into its messages.
FALLBACK = replace(HERMES, name="fallback", signs=())

_FUNCTION = "\n<function=$name>\n$arguments</function>\n"
_PARAMETER = Tagged("<parameter=$key>", "</parameter>", "\n", "\n", python_words=True)
QWEN_XML = Format(
    "qwen-xml",
    (
        Syntax("<tool_call>", _FUNCTION, "</tool_call>", _PARAMETER, between="\n"),
        # Qwen3-Coder often leaves out the first marker.
        Syntax("<function=", "$name>$arguments</function>", "</tool_call>", _PARAMETER,
               only_read=True),
    ),
    signs=("<function=example_function_name>",),
    before_calls="$text\n\n",
)  # fmt: skip

SEED = Format(
    "seed-oss",
    (
        Syntax("<seed:tool_call>", _FUNCTION, "</seed:tool_call>",
               replace(_PARAMETER, padding=""), between="\n"),
    ),
    signs=("<seed:tool_call>",),
    thought=("<seed:think>", "</seed:think>"),
    before_calls="$text\n\n",
    switch={False: {"thinking_budget": 0}},
)  # fmt: skip

_PREAMBLE = "<|channel|>commentary<|message|>"
GPT_OSS = Format(
    "gpt-oss",
    (
        Syntax(" to=", "functions.$name<|channel|>commentary json<|message|>$arguments"),
        Syntax("<|channel|>",
               "commentary to=functions.$name <|constrain|>json<|message|>$arguments",
               natural=True),
        *(
            Syntax(start, f"{to}{space}$name$rest<|message|>$arguments", only_read=True)
            for space in ("functions.", "")
            for start, to in [("to=", ""), ("<|channel|>", "$type to=")]
        ),
    ),
    signs=("<|channel|>analysis<|message|>",),
    thought=("<|channel|>analysis<|message|>", "<|end|>"),
    channels=Channels(
        starts=("<|channel|>", "<|constrain|>", "to="),
        body="<|message|>",
        answer="<|channel|>final<|message|>",
        preamble=_PREAMBLE,
        ends=("<|end|>", "<|call|>", "<|return|>"),
    ),
    before_calls=f"{_PREAMBLE}$text<|end|><|start|>assistant",
    stop_tokens=("<|call|>", "<|return|>"),
    efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
)  # fmt: skip

GEMMA_4 = Format(
    "gemma-4",
    (_gemma("<|tool_call>", "<tool_call|>", '<|"|>'),),
    signs=("<|tool_call>",),
    thought=("<|channel>thought", "<channel|>"),
    stop_tokens=("<|tool_response>", "<turn|>"),
)
FUNCTION_GEMMA = Format(
    "function-gemma",
    (_gemma("<start_function_call>", "<end_function_call>", "<escape>"),),
    signs=("<start_function_call>",),
    stop_tokens=("<start_function_response>",),
)

_LLAMA_CALL = Syntax("", '{"name": "$name", "parameters": $arguments}', between="; ", shared=True)
LLAMA = Format(
    "llama-3",
    (
        _LLAMA_CALL,
        replace(_LLAMA_CALL, start="<|python_tag|>", natural=True),
        *(replace(_python_list(start, ""), only_read=True) for start in ("", "<|python_tag|>")),
    ),
    signs=("<|python_tag|>", '{"name": function name, "parameters":'),
    before_calls="$text<|python_tag|>",
    stop_tokens=("<|eom_id|>", "<|eot_id|>"),
)

MISTRAL = Format(
    "mistral",
    (
        Syntax("[TOOL_CALLS]", "$name[ARGS]$arguments"),
        Syntax("[TOOL_CALLS]", "$name[CALL_ID]$id[ARGS]$arguments"),
        _list("[TOOL_CALLS]", call=_OBJECT.removesuffix("}") + ', "id": "$id"}'),
        _list("[TOOL_CALLS]"),
    ),
    signs=("[TOOL_CALLS]",),
    thought=("[THINK]", "[/THINK]"),
    ids=Ids("[A-Za-z0-9]{9}", "$digest"),
)

GLM = Format(
    "glm",
    (_keys_and_values("", ""), _keys_and_values("", "\n")),
    signs=("<arg_key>",),
    stop_tokens=("<|observation|>",),
)
LONGCAT = Format(
    "longcat",
    (
        _keys_and_values("longcat_", "\n"),
        Syntax("<longcat_tool_call>", f"\n{_OBJECT}\n", "</longcat_tool_call>", between="\n"),
    ),
    signs=("<longcat_tool_call>",),
    thought=("<longcat_think>", "</longcat_think>"),
)

_DEEPSEEK_CALLS = Syntax(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
    shared=True,
)
_FENCED = (
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>"
)
DEEPSEEK = Format(
    "deepseek",
    (_DEEPSEEK_CALLS, replace(_DEEPSEEK_CALLS, call=_FENCED, between="\n")),
    signs=("<｜tool▁calls▁begin｜>",),
    switch=_THINKING,
)
DSML = Format(
    "deepseek-dsml",
    tuple(
        _invokes(f"<｜DSML｜{block}>", f"</｜DSML｜{block}>", "｜DSML｜", ' string="$type"')
        for block in ("function_calls", "tool_calls")
    ),
    signs=("｜DSML｜",),
    before_calls="$text\n\n",
)

_KIMI_ID = "functions.$name:$number"
_KIMI_CALLS = Syntax(
    "<|tool_calls_section_begin|>",
    f"<|tool_call_begin|>{_KIMI_ID}<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
    "<|tool_calls_section_end|>",
    shared=True,
)
KIMI_K2 = Format(
    "kimi-k2",
    (
        _KIMI_CALLS,
        replace(_KIMI_CALLS, call=_KIMI_CALLS.call.replace("functions.", ""), only_read=True),
    ),
    signs=("<|tool_calls_section_begin|>", "<|im_system|>tool_declare"),
    ids=Ids(r"functions\..+:\d+", _KIMI_ID),
    switch=_THINKING,
)

_K3_CALLS = Syntax(
    "<|open|>tools<|sep|>",
    '<|open|>call tool="$name" index="$number"<|sep|>$arguments<|close|>call<|sep|>',
    "<|close|>tools<|sep|>",
    Tagged(
        '<|open|>argument key="$key" type="$type"<|sep|>',
        "<|close|>argument<|sep|>",
        types={**{kind: kind for kind in ANY_TYPE}, "integer": "number"},
    ),
    shared=True,
)
_K3_JSON = '<|open|>json type="object"<|sep|>$arguments<|close|>json<|sep|>'
KIMI_K3 = Format(
    "kimi-k3",
    (
        replace(_K3_CALLS, call=_K3_CALLS.call.replace("$arguments", _K3_JSON),
                arguments=Bracketed(), only_read=True),
        _K3_CALLS,
    ),
    token_signs=("<|end_of_msg|>",),
    thought=("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    noise=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
)  # fmt: skip

MINIMAX = Format(
    "minimax",
    (_invokes("<minimax:tool_call>", "</minimax:tool_call>"),),
    signs=("<minimax:tool_call>",),
)

LFM2 = Format(
    "lfm2",
    (
        _python_list("<|tool_call_start|>", "<|tool_call_end|>"),
        _list("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    signs=("<|tool_list_start|>", "<|tool_call_start|>"),
    token_signs=("<|tool_call_start|>",),
)

GRANITE = Format(
    "granite-3",
    (_list("<|tool_call|>"), replace(_list("<tool_call>"), only_read=True)),
    signs=("<|tool_call|>",),
    frame=("<response>", "</response>"),
    switch=_THINKING,
)

NEMOTRON = Format("nemotron", (_list("<TOOLCALL>", "</TOOLCALL>"),), signs=("<TOOLCALL>",))

MINICPM = Format(
    "minicpm",
    (
        Syntax("<function name=", '"$name">$arguments', "</function>",
               Tagged('<param name="$key">', "</param>", wrapper=("<![CDATA[", "]]>")),
               between="\n"),
    ),
    signs=('<param name="',),
)  # fmt: skip

_ATEM = _invokes(" to=", "</atem:function_calls>", "atem:")
_ATEM_BLOCK = "<|message|><atem:function_calls>\n"
MUSE = Format(
    "muse",
    (
        replace(_ATEM, opening=f"$rest{_ATEM_BLOCK}", only_read=True),
        replace(_ATEM, opening="", call=f"$name{_ATEM_BLOCK}{_ATEM.call}", shared=False),
    ),
    signs=("<atem:function_calls>",),
    thought=(" to=self<|message|>", "<|eom|>"),
    channels=Channels(
        starts=("to=",),
        body="<|message|>",
        answer=" to=user<|message|>",
        preamble=" to=commentary<|message|>",
        ends=("<|eom|>", "<|eot|>"),
    ),
    before_calls=" to=commentary<|message|>$text<|eom|><|start|>assistant",
)

# Where one family's signs are also in another's templates, the more particular comes first.
FAMILIES = (
    GPT_OSS, MUSE, GEMMA_4, FUNCTION_GEMMA, MISTRAL, DSML, DEEPSEEK, KIMI_K2, KIMI_K3, MINIMAX,
    LONGCAT, GLM, SEED, QWEN_XML, MINICPM, LFM2, NEMOTRON, HERMES, GRANITE, LLAMA,
)  # fmt: skip
