"""Follows one sequence: turns the backend's updates into what a front sends."""

from dataclasses import dataclass

from servicer.metrics.trace import ChoiceTrace
from servicer.processing.output_parsers.parts import OutputParser, Part
from servicer.protocol.backend import EngineOutput, FinishReason, LogprobEntry, Vectors


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    stop_token: int | None = None
    stop_string: str | None = None


@dataclass(frozen=True, slots=True)
class Delta:
    """New output of one choice. An empty one says that the choice is alive and waiting.

    `tokens` and `logprobs` include a stop token, and `parts` do not.
    """

    index: int
    tokens: tuple[int, ...] = ()
    logprobs: tuple[LogprobEntry, ...] = ()
    prompt_logprobs: tuple[LogprobEntry, ...] | None = None
    parts: tuple[Part, ...] = ()
    finish: Finish | None = None
    vectors: Vectors | None = None

    @property
    def is_heartbeat(self) -> bool:
        return not (self.tokens or self.parts or self.finish or self.prompt_logprobs is not None)

    @property
    def weight(self) -> int:
        """How many values this holds, as a measure of its memory."""
        return 1 + len(self.tokens) + sum(1 + len(entry.top) for entry in self.logprobs)


class Choice:
    def __init__(
        self, trace: ChoiceTrace, output_parser: OutputParser | None, max_tokens: int
    ) -> None:
        self.trace = trace
        self.tokens: list[int] = []
        # The last delta ends with tokens that the model did not write, and must go on from.
        self.is_diverted = False
        self._output_parser = output_parser
        self._max_tokens = max_tokens

    def read(self, update: EngineOutput) -> Delta:
        self._note_placement(update)
        if update.vectors is not None:
            return Delta(self.trace.index, finish=Finish("stop"), vectors=update.vectors)
        self.trace.drafted_tokens += update.drafted
        self.trace.accepted_tokens += update.accepted
        tokens, logprobs, self.is_diverted = update.tokens, update.logprobs, False
        finish = None
        if update.finish:
            finish = Finish(update.finish, tokens[-1] if update.finish == "stop" else None)
        parts: list[Part] = []
        if output_parser := self._output_parser:
            spoken = tokens[:-1] if update.finish == "stop" else tokens
            for count, token in enumerate(spoken, start=1):
                parts += output_parser.feed(token)
                if output_parser.stopped:
                    tokens, logprobs, finish = tokens[:count], logprobs[:count], Finish("stop")
                    break
                forced = output_parser.interruption()
                if forced and len(self.tokens) + count + len(forced) < self._max_tokens:
                    parts += (part for token in forced for part in output_parser.feed(token))
                    tokens, finish, self.is_diverted = tokens[:count] + forced, None, True
                    certain = (LogprobEntry(token, 0.0) for token in forced if logprobs)
                    logprobs = (*logprobs[:count], *certain)
                    break
            if finish:
                parts += output_parser.finish(cut_off=finish.reason != "stop")
                if output_parser.stop_string is not None:
                    finish = Finish("stop", stop_string=output_parser.stop_string)
            self.trace.reasoning_tokens = output_parser.reasoning_tokens
        self.tokens += tokens
        return Delta(
            self.trace.index, tokens, logprobs, update.prompt_logprobs, tuple(parts), finish
        )

    def _note_placement(self, update: EngineOutput) -> None:
        trace = self.trace
        trace.lost += [trace.nodes[-1] if trace.nodes else None] * update.failovers
        if admission := update.admission:
            # Usage describes the first start, so that a failover does not change it.
            if trace.queued_s is None:
                trace.queued_s = admission.queued_s
                trace.cached_tokens = admission.cached_tokens
            if trace.nodes[-1:] != [admission.node]:
                trace.nodes.append(admission.node)
