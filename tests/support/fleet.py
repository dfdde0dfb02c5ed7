"""A real Ray cluster of several nodes on loopback, with ways to break it."""

import contextlib
import json
import os
import shutil
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import httpx
import psutil
import yaml

import mlx_fleet
from tests.support.ray_environment import loopback_environment
from tests.support.waiting import free_port, wait_until

REPOSITORY = Path(__file__).parents[2]
GIB = 1 << 30
NODE_SETTINGS = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_worker_niceness": "0",
    "RAY_DEDUP_LOGS": "0",
    "HF_HUB_OFFLINE": "1",
    # The nodes share this machine's cores.
    "OPENBLAS_NUM_THREADS": "1",
    # Replicas can then load a backend from the tests or the benchmarks.
    "PYTHONPATH": str(REPOSITORY),
}


class Fleet:
    """Each node has a name, and its own empty Hugging Face cache with no Hub behind it."""

    def __init__(self, cluster, scratch):
        self.http_port, self.grpc_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.http_port}"
        self.grpc_address = f"127.0.0.1:{self.grpc_port}"
        self.scratch = scratch
        self.config_path = scratch / "serve_config.yaml"
        self.client = None
        self._cluster = cluster
        self._nodes = {}
        self._http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)

    def add_node(self, name, *, memory_gib):
        own = self.scratch / name
        environment = {
            "MLX_FLEET_NODE_NAME": name,
            "HF_HOME": str(own / "hf"),
            "HF_HUB_CACHE": str(own / "hf" / "hub"),
            "XDG_CACHE_HOME": str(own / "cache"),
        }
        with mock.patch.dict(os.environ, environment):
            self._nodes[name] = self._cluster.add_node(
                num_cpus=1,
                memory=int(memory_gib * GIB),
                object_store_memory=100 << 20,
                include_dashboard=False,
                node_ip_address="127.0.0.1",
                wait=False,
            )

    def give_model(self, node, model_id, folder, commit="0" * 40):
        """Put a folder's files in the node's cache, as if it had downloaded them."""
        repository = self.scratch / node / "hf" / "hub" / f"models--{model_id.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / commit, copy_function=_link)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)

    def write_config(self, args, *, import_path="mlx_fleet:build_app"):
        """The repository's serve_config.yaml, with these `args` and this fleet's ports."""
        config = yaml.safe_load((REPOSITORY / "serve_config.yaml").read_text())
        config["applications"][0].update(args=args, import_path=import_path)
        config["http_options"]["port"] = self.http_port
        config["grpc_options"]["port"] = self.grpc_port
        self.config_path.write_text(json.dumps(config))
        return self.config_path

    def deploy(self, args, **options):
        """Do what `serve run` does."""
        import ray
        from ray.serve import scripts

        if not ray.is_initialized():
            ray.init(address=self._cluster.address, namespace="serve", log_to_driver=False)
        path = self.write_config(args, **options)
        scripts.run.main([str(path), "--non-blocking"], standalone_mode=False)
        wait_until(self.answers, timeout=240)
        self.client = self.client or mlx_fleet.connect()

    def status(self):
        return self._http.get("/status").raise_for_status().json()

    def usage(self):
        return Counter(self._http.get("/v1/usage?since=2d").raise_for_status().json()["total"])

    def workers(self, model):
        """By node name. A replaced worker hides the one that it replaces."""
        mine = [worker for worker in self.status()["workers"] if worker["model"] == model]
        return {worker["machine"]["name"]: worker for worker in reversed(mine)}

    def serving(self, model):
        return {name for name, w in self.workers(model).items() if w["state"] == "serving"}

    def wait_for(self, model, nodes):
        wait_until(lambda: self.serving(model) == set(nodes), timeout=200)

    @contextlib.contextmanager
    def served_only_by(self, model, node, *, freeze):
        """Freezes the worker on the other node, and waits until the ingress has noticed."""
        with frozen([self.process(freeze, f"worker-{model}")]):
            self.wait_for(model, {node})
            yield

    def is_idle(self, model=None):
        workers = self.workers(model).values() if model else self.status()["workers"]
        loads = [worker["load"] for worker in workers]
        return not any(load["running"] or load["waiting"] for load in loads)

    def wait_until_paused(self, model):
        """Wait until the open streams have filled their buffers, and hold no row."""

        def is_paused():
            before = self.status()["generated_tokens"]
            time.sleep(1.5)
            return self.is_idle(model) and self.status()["generated_tokens"] == before

        wait_until(is_paused, 200)

    def processes(self, node):
        """The node's raylet and all that it started."""
        raylet = psutil.Process(self._nodes[node].all_processes["raylet"][0].process.pid)
        return [raylet, *raylet.children(recursive=True)]

    def process(self, node, title):
        """The process whose title has `title` in it, such as "worker-tiny" or "ingress"."""
        for process in self.processes(node):
            with contextlib.suppress(psutil.Error):
                if f":{title}" in " ".join(process.cmdline()[:2]):
                    return process
        raise LookupError(f"{node} runs no {title}")

    def kill_node(self, name):
        send_signal(self.processes(name), signal.SIGKILL)
        self._cluster.remove_node(self._nodes.pop(name), allow_graceful=False)

    def has_lost(self, name):
        return (
            name not in self._nodes
            or self._nodes[name].all_processes["raylet"][0].process.poll() is not None
        )

    def kill_everything(self):
        for name in self._nodes:
            with contextlib.suppress(psutil.Error):
                send_signal(self.processes(name), signal.SIGKILL)
        self._http.close()

    def answers(self):
        with contextlib.suppress(httpx.TransportError):
            return self._http.get("/status", timeout=2).status_code == 200
        return False


def send_signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def frozen(processes):
    send_signal(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        send_signal(processes, signal.SIGCONT)


def _link(source, target):
    Path(target).symlink_to(Path(source).resolve())


@contextlib.contextmanager
def running_fleet(**node_settings):
    """A cluster with no nodes yet. The first one added is the head."""
    # Socket paths are short, so pytest's own folders will not do.
    with tempfile.TemporaryDirectory(prefix="mf", dir="/tmp", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        environment = {**loopback_environment(scratch), **NODE_SETTINGS, **node_settings}
        with mock.patch.dict(os.environ, environment, clear=True):
            import ray
            from ray.cluster_utils import Cluster

            cluster = Cluster(shutdown_at_exit=False)
            fleet = Fleet(cluster, scratch)
            try:
                yield fleet
            finally:
                ray.shutdown()
                fleet.kill_everything()
                cluster.shutdown()
