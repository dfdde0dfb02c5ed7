"""A backend that plays a script, for output and faults that a real model will not give on cue."""

import asyncio

from servicer.protocol.backend import EngineOutput, LogprobEntry, SequenceStart
from servicer.protocol.status import FleetStatus, Health, Machine, WorkerStatus


class ScriptedBackend:
    """Plays `script` for every request. It is a list, or a function from the request to one.

    An item is a list of tokens, an EngineOutput, an exception to raise, or an asyncio.Event to wait
    for. max_tokens, stop tokens and resumed tokens are honoured.
    """

    def __init__(self, script=(), *, model="tiny"):
        self.script = list(script)
        self.requests = []
        self.generating = 0
        self.model_health = Health(True)
        worker = WorkerStatus("worker-1", model, Machine("node-1", "test chip", 1 << 34), "serving")
        self.fleet_status = FleetStatus(workers=(worker,))

    async def generate(self, request):
        self.requests.append(request)
        self.generating += 1
        admission = SequenceStart("node-1", cached_tokens=0, queued_s=0.0)
        position = 0
        try:
            for item in self.script(request) if callable(self.script) else self.script:
                await asyncio.sleep(0)
                if isinstance(item, Exception):
                    raise item
                if isinstance(item, asyncio.Event):
                    await item.wait()
                    continue
                if isinstance(item, EngineOutput):
                    yield item
                    continue
                tokens, finish = [], None
                for token in item:
                    position += 1
                    if position > len(request.resumed):
                        tokens.append(token)
                    if token in request.stop_token_ids:
                        finish = "stop"
                    elif position >= request.max_tokens:
                        finish = "length"
                    if finish:
                        break
                logprobs = () if request.logprobs is None else _logprobs(tokens, request.logprobs)
                yield EngineOutput(tuple(tokens), logprobs, admission=admission, finish=finish)
                admission = None
                if finish:
                    return
        finally:
            self.generating -= 1

    def health(self, model):
        return self.model_health

    def status(self):
        return self.fleet_status

    async def flush_cache(self, model):
        return 0


def _logprobs(tokens, count):
    return tuple(
        LogprobEntry(token, -0.5, tuple((token + rank, -0.5 - rank) for rank in range(count)))
        for token in tokens
    )
