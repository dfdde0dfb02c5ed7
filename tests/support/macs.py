"""A fleet of the real commands. Each Mac has its own network namespace, home and model folders."""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml

from mlx_fleet.cli.node.ray_node import CLUSTER_VARIABLE, DEFAULTS, WITHOUT_HEAD
from mlx_fleet.cli.terminal.display import machines_of
from tests.support import http_load
from tests.support.commands import Command, short_scratch
from tests.support.fleet import send_signal
from tests.support.namespaces import can_make_namespaces, running_switch
from tests.support.ray_environment import loopback_environment
from tests.support.waiting import wait_until

MLX_FLEET = [sys.executable, "-P", "-m", "mlx_fleet.cli.main"]
KEY = "a-key-of-the-config"
PATIENCE_S = 300
needs_namespaces = pytest.mark.skipif(
    not can_make_namespaces(), reason="needs Linux's namespaces, and iproute2"
)
# The standard library starts sooner than httpx, and this runs many times.
_FETCH = """
import http.client, json, sys
host, method, path, key, body = sys.argv[1:]
try:
    connection = http.client.HTTPConnection(host, 8000, timeout=60)
    headers = {"x-api-key": key, "content-type": "application/json"}
    connection.request(method, path, body or None, headers)
    reply = connection.getresponse()
    print(json.dumps([reply.status, json.load(reply)]))
except (OSError, ValueError):
    print("[0, {}]")
"""


class Mac:
    def __init__(self, fleet, name):
        self.name, self.host, self._fleet = name, fleet.switch.add_host(), fleet
        own = fleet.scratch / name
        self.environment = loopback_environment(own) | {
            "MLX_FLEET_NODE_NAME": name,
            "XDG_STATE_HOME": str(own / "state"),
            "XDG_CACHE_HOME": str(own / "cache"),
            "HF_HOME": str(own / "hf"),
            "HF_HUB_OFFLINE": "1",
            "TMPDIR": str(own),
        }
        del self.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # it keeps `up` on loopback
        self.home, self.address, self.command = own / "home", self.host.address, None
        self.memory = "4GiB"

    @property
    def url(self):
        return f"http://{self.address}:8000"

    @property
    def grpc_address(self):
        return f"{self.address}:9000"

    def start(self, *arguments, stdin=""):
        command = self.host.command(*MLX_FLEET, *arguments, "--memory", self.memory)
        started = Command(command, environment=self.environment, folder="/", stdin=stdin)
        self.command = self._fleet.stack.enter_context(started)
        return self

    def start_ray(self, *options):
        """Start a plain Ray node. Ray's own `ray start` would ask a public address for its own."""
        self.environment |= {**DEFAULTS, **WITHOUT_HEAD, CLUSTER_VARIABLE: "0"}
        self.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a-token"}
        start = [
            sys.executable,
            "-P",
            "-m",
            "deployments.ray.commands",
            "ray",
            "start",
            self.address,
        ]
        start += [*options, f"--memory={4 << 30}", f"--object-store-memory={100 << 20}"]
        start += [f"--temp-dir={self.environment['RAY_TMPDIR']}/ray"]
        command = self.host.command("sh", "-c", 'sleep 86400 | "$@"', "sh", *start)
        self.command = self._fleet.stack.enter_context(
            Command(command, environment=self.environment, folder="/")
        )
        self.command.wait_for("Ray runtime started")

    def run(self, *arguments):
        return self.host.run(*MLX_FLEET, *arguments, env=self.environment)

    def fetch(self, path, body=None, *, key=KEY, method=None, is_local=False):
        """The status and the JSON of a call from another machine, or from this Mac.

        One from this Mac without a key goes to its loopback.
        """
        method, body = method or ("POST" if body else "GET"), json.dumps(body) if body else ""
        caller = self.host if is_local else self._fleet.switch.own
        host = "127.0.0.1" if is_local and not key else self.address
        return json.loads(caller.run(sys.executable, "-ISc", _FETCH, host, method, path, key, body))

    def workers(self, **options):
        """The Macs of each model's serving workers, as this Mac's ingress sees them."""
        found = {}
        for worker in self.fetch("/status", **options)[1].get("workers", ()):
            machines = machines_of(worker)
            if worker["state"] == "serving":
                found.setdefault(worker["model"], set()).update(m["name"] for m in machines)
        return found

    def wait_for(self, **models):
        wanted = {model: {mac.name for mac in macs} for model, macs in models.items()}
        wait_until(lambda: wanted.items() <= self.workers().items(), PATIENCE_S)

    def process(self, title):
        """The process whose title has this in it, such as ":worker-tiny" or "raylet"."""
        for process in self.host.processes():
            with contextlib.suppress(psutil.Error):
                if title in " ".join(process.cmdline()[:1]):
                    return process
        raise LookupError(f"{self.name} runs no {title}")

    def runs(self, title):
        with contextlib.suppress(LookupError):
            return bool(self.process(title))
        return False

    def count_nodes(self):
        return sum(_name_of(process) == "raylet" for process in self.command.survivors())

    def resident_megabytes(self):
        """The memory of the processes that make this Mac an endpoint and keep it in the fleet."""
        marks = {"ingress": ":ingress", "supervisor": "mlx_fleet.cli.main", "relay": "head_relay"}
        sizes = {
            " ".join(p.cmdline()): p.memory_info().rss // 10**6 for p in self.command.survivors()
        }
        return {
            name: max(n for line, n in sizes.items() if mark in line)
            for name, mark in marks.items()
        }

    def edit_config(self, change):
        """Change the `args` in this Mac's copy of the fleet's config."""
        (path,) = self.home.glob(".ray/mlx-fleet/*/config/serve_config.yaml")
        config = yaml.safe_load(path.read_text())
        change(config["applications"][0]["args"])
        path.write_text(yaml.safe_dump(config))

    def kill(self):
        send_signal(self.command.survivors(), signal.SIGKILL)

    @contextlib.contextmanager
    def asleep(self):
        processes = self.command.survivors()
        with self._fleet.switch.dropping(self.host):
            send_signal(processes, signal.SIGSTOP)
            try:
                yield
            finally:
                send_signal(processes, signal.SIGCONT)

    @contextlib.contextmanager
    def under_load(self, requests, *, longest_s=10):
        """Another machine repeats the requests. All must be answered, alike and in time.

        It yields a list, which then gets a result with the `usage` of each reply.
        """
        arguments = http_load.__file__, self.url, KEY, json.dumps(requests)
        command = self._fleet.switch.own.command(sys.executable, "-P", *arguments)
        with (
            tempfile.TemporaryFile() as output,
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output) as client,
        ):
            yield (replies := [])
            client.communicate()
            output.seek(0)
            results = [json.loads(line) for line in output]
        replies += results
        slowest = max(results, key=lambda result: result["s"])
        print(f"{self.name} answered {len(results)} requests. The slowest: {slowest}")
        assert [result for result in results if "error" in result] == []
        answers = {(result["name"], result["answer"]) for result in results}
        assert sorted(name for name, _ in answers) == sorted(requests)
        assert slowest["s"] < longest_s


class Macs:
    """`models` is a folder that only the first Mac can see."""

    def __init__(self, stack, names, models):
        self.stack, self.scratch = stack, stack.enter_context(short_scratch())
        self.switch = stack.enter_context(running_switch())
        self.all = [Mac(self, name) for name in names]
        for mac in self.all[1:]:
            mac.host.run("mount", "-t", "tmpfs", "none", models)
        self.config = Path(models) / "serve_config.yaml"

    def write_config(self, **args):
        config = {"applications": [{"args": {"api_keys": [KEY], **args}}]}
        self.config.write_text(json.dumps(config | {"http_options": {"host": "0.0.0.0"}}))

    def start(self, **args):
        """Start the first with these `args`, and have the others join with a code each."""
        first, *others = self.all
        self.write_config(**args)
        first.start("up", self.config).command.wait_for("Starting a cluster")
        for mac in others:
            mac.start(*first.run("invite").split()[1:])
        return self.all

    def head_seen_by(self, mac):
        note = next(self.scratch.glob(f"{mac.name}/state/mlx-fleet/*.json"))
        return json.loads(note.read_text())["head"]

    def are_settled(self, macs):
        """Whether these Macs are in one cluster, and have ended their old nodes."""
        heads = {*map(self.head_seen_by, macs)}
        return len(heads) == 1 and all(heads) and all(mac.count_nodes() == 1 for mac in macs)

    def wait_until_settled(self, macs):
        wait_until(lambda: self.are_settled(macs), PATIENCE_S)


def _name_of(process):
    with contextlib.suppress(Exception):
        return process.name()


@contextlib.contextmanager
def running_macs(count, models):
    with contextlib.ExitStack() as stack:
        yield Macs(stack, ["first", "second", "third"][:count], models)


def completion(model, **fields):
    body = {"model": model, "prompt": "The", "max_tokens": 8, "temperature": 0}
    return "/v1/completions", body | fields
