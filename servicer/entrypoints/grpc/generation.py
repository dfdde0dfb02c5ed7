"""MlxEngine.Generate: translates its request into a Call, and deltas into its responses."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from servicer.entrypoints.grpc.caller import Caller
from servicer.entrypoints.grpc.messages import mlx_engine_pb2 as pb
from servicer.metrics.trace import ChoiceTrace
from servicer.processing.prompts import Prompt, text_prompt
from servicer.processing.served_model import ServedModel
from servicer.protocol.backend import LogprobEntry
from servicer.protocol.errors import InvalidRequestError
from servicer.protocol.sampling import SamplingFields
from servicer.serving.call import Call, Options
from servicer.serving.service import Service


async def generate(service: Service, message: Any, caller: Caller) -> AsyncGenerator[Any, None]:
    with caller.open(service, message.request_id) as request:
        model = await service.model(caller.model, request.caller)
        options = replace(read_options(message.sampling_params), cache_salt=caller.cache_salt)
        request.start(Call(model, [await _read_prompt(message, model)], options))
        (trace,) = request.trace.choices
        tokens: list[int] = []
        logprobs: list[LogprobEntry] = []
        generated_count = 0
        async for delta in request:
            generated_count += len(delta.tokens)
            # The stop token is left out: SMG would show it as text unless it is the tokenizer's own
            # EOS.
            stop_token = delta.finish.stop_token if delta.finish else None
            end = None if stop_token is None else -1
            new_tokens, new_logprobs = delta.tokens[:end], delta.logprobs[:end]
            tokens += new_tokens
            logprobs += new_logprobs
            if message.stream and new_tokens:
                chunk = _usage_and_logprobs(trace, len(tokens), new_logprobs)
                yield pb.GenerateResponse(chunk={"token_ids": new_tokens, **chunk})
            if delta.finish:
                complete = pb.GenerateComplete(
                    output_ids=tokens,
                    finish_reason=delta.finish.reason,
                    matched_stop_token_id=stop_token,
                    **_usage_and_logprobs(trace, generated_count, logprobs),
                )
                yield pb.GenerateResponse(complete=complete)


def read_options(params: Any) -> Options:
    """Translate the SamplingParams message. In a field without presence, zero means unset."""

    def optional(name: str) -> Any:
        return getattr(params, name) if params.HasField(name) else None

    sampling = {}
    for name in SamplingFields.model_fields:
        value = getattr(params, name)
        if value or (name == "temperature" and params.HasField(name)):
            sampling[name] = _undo_float32(value)
    return Options(
        sampling,
        logit_bias=dict(params.logit_bias),
        seed=optional("seed"),
        max_tokens=optional("max_tokens"),
        stop_token_ids=list(params.stop_token_ids),
        ignore_eos=params.ignore_eos,
        logprobs=optional("logprobs"),
    )


def _undo_float32(value: float) -> float:
    """Undo protobuf's float32 rounding, so that 0.01 passes the same range check as over HTTP."""
    return value if isinstance(value, int) else float(str(np.float32(value)))


async def _read_prompt(message: Any, model: ServedModel) -> Prompt:
    match message.WhichOneof("input"):
        case "tokenized":
            # Not copied: a repeated field is slow to copy, and validation may yet refuse it as too
            # long.
            return Prompt(message.tokenized.input_ids)
        case "text":
            return Prompt((await text_prompt(model, message.text)).tokens)
    raise InvalidRequestError("The request has neither tokenized nor text input.")


def _usage_and_logprobs(
    trace: ChoiceTrace, completion_tokens: int, logprobs: Sequence[LogprobEntry]
) -> dict[str, Any]:
    """The usage and logprobs fields that a chunk and the final response share."""
    fields: dict[str, Any] = {
        "prompt_tokens": trace.prompt_tokens,
        "completion_tokens": completion_tokens,
        "cached_tokens": trace.cached_tokens,
    }
    if logprobs:
        fields["output_logprobs"] = pb.OutputLogProbs(
            token_ids=[entry.token for entry in logprobs],
            token_logprobs=[entry.logprob for entry in logprobs],
            top_logprobs=[
                {"token_ids": [i for i, _ in entry.top], "values": [v for _, v in entry.top]}
                for entry in logprobs
                if entry.top
            ],
        )
    return fields
