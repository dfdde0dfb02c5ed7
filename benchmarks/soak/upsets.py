"""What the soak does to the fleet: faults, and an operator's changes by the real commands."""

import collections
import itertools
import signal
import time

import httpx

from benchmarks.soak.traffic import Traffic
from tests.support.commands import invoke
from tests.support.fleet import Fleet, frozen, send_signal
from tests.support.waiting import wait_until

NODE_MEMORY_GIB = 20
FREEZE_S = 8


def kill_process(fleet: Fleet, node: str, title: str) -> None:
    send_signal([fleet.process(node, title)], signal.SIGKILL)


def freeze_process(fleet: Fleet, node: str, title: str) -> None:
    with frozen([fleet.process(node, title)]):
        time.sleep(FREEZE_S)


def kill_node(fleet: Fleet, node: str) -> None:
    fleet.kill_node(node)
    fleet.add_node(node, memory_gib=NODE_MEMORY_GIB)


def freeze_node(fleet: Fleet, node: str) -> None:
    with frozen(fleet.processes(node)):
        time.sleep(FREEZE_S)


def drain(node: str) -> None:
    invoke("drain", node)
    invoke("resume", node)


class KeyChanges:
    """The last key but one stays, since a client may have just picked it up."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic, self._numbers = traffic, itertools.count()
        self._keys: collections.deque[tuple[str, str]] = collections.deque()

    def change(self) -> None:
        name, config = f"caller {next(self._numbers)}", self._traffic.fleet.config_path
        key = invoke("keys", "add", name, "--config", config).split()[-1]
        wait_until(lambda: self._status(key) == 200)
        self._traffic.key = key
        self._keys.append((name, key))
        if len(self._keys) > 2:
            name, old = self._keys.popleft()
            invoke("keys", "revoke", name, "--config", config)
            wait_until(lambda: self._status(old) == 401)

    def _status(self, key: str) -> int:
        headers = {"x-forwarded-for": "127.0.0.2", "x-api-key": key}
        url = f"{self._traffic.fleet.url}/v1/models"
        return httpx.get(url, headers=headers, trust_env=False, timeout=60).status_code
