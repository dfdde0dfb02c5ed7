"""A scripted fleet behind the real entrypoints, for the status page and the terminal views."""

import contextlib
import dataclasses

from tokenizers import Tokenizer

from servicer.config import parse_config
from servicer.protocol.status import EngineLoad, FleetEvent, Machine, RankStatus, WorkerStatus
from tests.support.scripted import ScriptedBackend
from tests.support.standalone import running_standalone
from tests.support.tiny_models import EOS
from tests.support.waiting import wait_until

KEY = "the-right-key"
GIB = 1 << 30
WORKER = WorkerStatus(
    "worker-1",
    "tiny",
    Machine("studio", "Test Chip", 64 * GIB),
    "serving",
    load=EngineLoad(
        running=3, waiting=2, decode_tokens_per_s=47, kv_bytes=GIB, kv_budget_bytes=4 * GIB
    ),
)
SHARDS = (
    RankStatus(WORKER.machine, tuple(range(20)), peak_bytes=9),
    RankStatus(Machine("mini", "Other Chip", 16 * GIB), tuple(range(20, 25)), peak_bytes=4),
)


class WatchedFleet:
    def __init__(self, server, backend, folder):
        self.url = server.url
        self.service, self.loop = server.service, server.loop
        self.backend = backend
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def reset(self):
        wait_until(lambda: self.service.active_requests == 0)
        vars(self.backend).update(vars(ScriptedBackend()))
        self.show()

    def show(self, *, events=(), idle=(), **worker):
        """Report one worker, which differs from WORKER as `worker` says."""
        self.backend.fleet_status = dataclasses.replace(
            self.backend.fleet_status,
            workers=(dataclasses.replace(WORKER, **worker),),
            idle_machines=tuple(idle),
            events=tuple(FleetEvent(0.0, message) for message in events),
        )

    def reply(self, text, then=(EOS,)):
        self.backend.script = [self.tokenizer.encode(text).ids, then]

    def last_prompt(self):
        return self.tokenizer.decode(self.backend.requests[-1].prompt)

    def distrust_loopback(self, monkeypatch):
        """Treat every caller as one from another machine, which needs the key."""
        monkeypatch.setattr(self.service.access, "_trusts", lambda address: False)


@contextlib.contextmanager
def watched_fleet(folder):
    config = parse_config(
        {
            "models": [{"model": str(folder), "name": "tiny"}],
            "enable_request_statistics": True,
            "api_keys": [KEY],
        }
    )
    backend = ScriptedBackend()
    with running_standalone(config, backend=backend) as server:
        yield WatchedFleet(server, backend, folder)
