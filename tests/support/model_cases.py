"""Five things that a Qwen3 must get right, for any OpenAI client that reaches one."""

import json

CAPITAL_QUESTION = "What is the capital of France?"
SUM_QUESTION = "What is 2 + 3?"
COUNTING_QUESTION = "Count from 1 to 10."
WEATHER_QUESTION = "What is the weather in Paris?"
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}


def ask(client, model, question, *, thinking=False, max_tokens=1024, **options):
    return client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": question}],
        temperature=0,
        max_tokens=max_tokens,
        extra_body={"chat_template_kwargs": {"enable_thinking": thinking}},
        **options,
    )


def chat(client, model):
    reply = ask(client, model, CAPITAL_QUESTION)
    assert "Paris" in reply.choices[0].message.content
    assert "<|im_end|>" not in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.completion_tokens > 0


def streamed_chat(client, model):
    chunks = list(ask(client, model, CAPITAL_QUESTION, stream=True))
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert "Paris" in "".join(choice.delta.content or "" for choice in choices)
    assert choices[0].delta.role == "assistant"
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["stop"]
    assert len({chunk.id for chunk in chunks}) == 1


def tool_call(client, model):
    (choice,) = ask(client, model, WEATHER_QUESTION, tools=[WEATHER_TOOL]).choices
    (call,) = choice.message.tool_calls
    assert call.function.name == "get_weather"
    assert "Paris" in json.loads(call.function.arguments)["city"]
    assert choice.finish_reason == "tool_calls"


def reasoning_content(client, model):
    message = ask(client, model, SUM_QUESTION, thinking=True).choices[0].message
    assert message.reasoning_content.strip()
    assert "5" in message.content
    assert "think>" not in message.reasoning_content + message.content


def max_tokens_finish(client, model):
    reply = ask(client, model, COUNTING_QUESTION, max_tokens=5)
    assert reply.choices[0].finish_reason == "length"
    assert reply.usage.completion_tokens == 5


CASES = (chat, streamed_chat, tool_call, reasoning_content, max_tokens_finish)
