"""How each contender is started. All have their default settings unless their name says more."""

import contextlib
import dataclasses
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psutil
import yaml
from ray import serve

from benchmarks.peers.calls import HOST, Endpoint
from benchmarks.peers.preparation import ROOT, SMG_PYTHON
from benchmarks.peers.processes import running
from tests.support.fleet import running_fleet
from tests.support.ray_environment import loopback_environment
from tests.support.waiting import free_port

LAUNCH = ["-m", "benchmarks.peers.launch"]
SCRIPTS = Path(sys.executable).parent


@dataclass(frozen=True)
class Model:
    folder: Path
    end_tokens: list[int]

    def at(self, port: int, *, bare: bool = False) -> Endpoint:
        # The folder's path is the one name that every contender knows the model by.
        return Endpoint(port, str(self.folder), self.end_tokens, bare)


@dataclass(frozen=True)
class Contender:
    title: str
    start: Callable[[Model, Path], AbstractContextManager[Endpoint]]


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _answers(port: int, path: str) -> bool:
    try:
        return httpx.get(f"http://{HOST}:{port}{path}", trust_env=False).status_code == 200
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def mlx_fleet(model: Model, log: Path, **settings: Any) -> Iterator[Endpoint]:
    port, grpc_port = free_port(), free_port()
    config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    config["http_options"].update(host=HOST, port=port)
    config["grpc_options"].update(port=grpc_port)
    arguments = config["applications"][0]["args"]
    folder = str(model.folder)
    arguments["models"] = [{**arguments["models"][0], "model": folder, "name": folder, **settings}]
    # Ray puts Unix sockets in this folder, and macOS's own temporary one is too long for them.
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch,
        contextlib.ExitStack() as server,
    ):
        path, cache = Path(scratch) / "serve_config.yaml", Path(scratch) / "cache"
        path.write_text(yaml.safe_dump(config))

        def restart() -> None:
            server.close()
            _drop_from_page_cache(cache)
            server.enter_context(
                running(
                    [ROOT / "scripts" / "serve-run", path],  # as `make run` does
                    ready=partial(_answers, port, "/health"),
                    log=log,
                    environment=loopback_environment(Path(scratch))
                    | {"XDG_CACHE_HOME": str(cache)},
                )
            )

        restart()
        yield dataclasses.replace(model.at(port), restart=restart)


def _drop_from_page_cache(folder: Path) -> None:
    """So that the files are really read from the disk. macOS has no call for it."""
    for path in folder.rglob("*.piece") if sys.platform == "linux" else ():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def two_nodes(model: Model, log: Path, **settings: Any) -> Iterator[Endpoint]:
    name, nodes = str(model.folder), ("head", "other")
    # Only one of the workers computes at a time, so each may use every core.
    with running_fleet(OPENBLAS_NUM_THREADS=str(os.cpu_count())) as fleet:
        for node in nodes:
            fleet.add_node(node, memory_gib=psutil.virtual_memory().total / (3 << 30))
        own = {"model": name, "min_replicas": "all", "speculation": False, **settings}
        fleet.deploy({"models": [own]})
        fleet.wait_for(name, nodes)

        def drain() -> None:
            (node,) = fleet.status()["recent_requests"][0]["nodes"]
            serve.get_app_handle("mlx-fleet").drain.remote(node, drained=True).result()

        yield dataclasses.replace(model.at(fleet.http_port), drain_busy_node=drain)


@contextlib.contextmanager
def batch_generator(model: Model, log: Path) -> Iterator[Endpoint]:
    port = free_port()
    command = [sys.executable, *LAUNCH, "benchmarks.peers.bare", model.folder, port]
    with running(command, ready=partial(_listens, port), log=log):
        yield model.at(port, bare=True)


@contextlib.contextmanager
def mlx_lm_server(model: Model, log: Path, *, options: tuple[str, ...] = ()) -> Iterator[Endpoint]:
    port = free_port()
    command = [sys.executable, *LAUNCH, "mlx_lm", "server", "--model", model.folder]
    command += ["--host", HOST, "--port", port, *options]
    with running(command, ready=partial(_answers, port, "/health"), log=log):
        yield model.at(port)


@contextlib.contextmanager
def smg(model: Model, log: Path) -> Iterator[Endpoint]:
    port, worker_port, metrics_port = free_port(), free_port(), free_port()
    worker = [SMG_PYTHON, *LAUNCH, "smg_grpc_servicer.mlx.server", "--model", model.folder]
    worker += ["--host", HOST, "--port", worker_port]
    gateway = [SCRIPTS / "smg", "launch", "--worker-urls", f"grpc://{HOST}:{worker_port}"]
    gateway += ["--host", HOST, "--port", port]
    gateway += ["--prometheus-host", HOST, "--prometheus-port", metrics_port]
    with (
        running(worker, ready=partial(_listens, worker_port), log=log),
        running(gateway, ready=partial(_answers, port, "/readiness"), log=log),
    ):
        yield model.at(port)


CONTENDERS = {
    "mlx-fleet": Contender("mlx-fleet, no speculation", partial(mlx_fleet, speculation=False)),
    "speculating": Contender("mlx-fleet", mlx_fleet),
    "disk": Contender("mlx-fleet, disk cache", partial(mlx_fleet, disk_cache_size="10GB")),
    "two-nodes": Contender("Two nodes", two_nodes),
    "two-cold-nodes": Contender("Two nodes, no cache", partial(two_nodes, prefix_cache_size=0)),
    "mlx-lm": Contender("mlx_lm.server", mlx_lm_server),
    "mlx-lm-64": Contender(
        "mlx_lm.server, step 64", partial(mlx_lm_server, options=("--prefill-step-size", "64"))
    ),
    "smg": Contender("SMG servicer", smg),
    "bare": Contender("BatchGenerator", batch_generator),
}
