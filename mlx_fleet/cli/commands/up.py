"""`mlx-fleet up`: starts the head and the application, and watches over them."""

import contextlib
import ipaddress
import json
import os
import re
import secrets
import time
from typing import Annotated, Any

import typer

from mlx_fleet.cli.commands import options
from mlx_fleet.cli.config.config_file import Overrides, Settings, load_settings
from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import macos, progress, token_file
from mlx_fleet.cli.node.child import ChildProcess
from mlx_fleet.cli.node.deployer import FAILURE_MARK
from mlx_fleet.cli.node.head import ask_head
from mlx_fleet.cli.node.launch import Launch
from mlx_fleet.cli.node.network import (
    LOOPBACK,
    HostPort,
    UnreachableError,
    check_free_ports,
    check_own_address,
    local_addresses,
)
from mlx_fleet.cli.node.ray_node import (
    CLUSTER_VARIABLE,
    DRAIN_S,
    START_TIMEOUT_S,
    RunningNode,
    node_environment,
    offered_memory,
    running_node,
)
from mlx_fleet.cli.node.run import Run, running
from mlx_fleet.cli.terminal.command_log import CommandLog, plain
from servicer.keys import KEYS_VARIABLE, configured_keys

# Requests that arrive during the drain have this long, while Serve removes the replicas.
REMOVAL_S = 20
_REQUEST_STATS = re.compile(r'\{.*"request_stats".*\}')


def up(
    config: options.Config = None,
    model: options.Model = None,
    host: options.Host = None,
    http_port: options.HttpPort = None,
    grpc_port: options.GrpcPort = None,
    ray_port: Annotated[
        int, typer.Option(min=1024, max=65535, help="The port that other Macs join.")
    ] = options.DEFAULT_RAY_PORT,
    node_ip: options.NodeIp = None,
    memory: options.Memory = None,
    enable_request_statistics: options.RequestStatistics = False,
) -> None:
    """Start a cluster with this Mac as its head, and serve until stopped."""
    if model and os.path.isdir(model):  # noqa: PTH112
        model = os.path.abspath(model)  # noqa: PTH100  (`reload` may run in another folder)
    overrides = Overrides(model, host, http_port, grpc_port, enable_request_statistics)
    settings = load_settings(config, overrides)
    configured_keys(settings.fleet)
    check_model_folders(settings)
    memory = offered_memory(memory)
    head = HostPort(node_ip or head_address(), ray_port)
    check_own_address(head.host)
    check_free_ports(listening_endpoints(settings, ray_port))
    environment, keys = node_environment(token_file.token_path()), []
    if settings.host not in (LOOPBACK, "0.0.0.0"):
        # This command then reaches the fleet from an address that may not be trusted.
        keys = [secrets.token_hex()]
        environment[KEYS_VARIABLE] = f"{os.environ.get(KEYS_VARIABLE, '')},{keys[0]}"
    launch = Launch(command="up", head=str(head), config=settings.path, overrides=overrides)
    token = token_file.head_token()

    with running("up") as run, launch.noted():
        run.log.say(
            f"Starting the head at {head}, with {memory / macos.GIB:.1f} GiB for models.\n"
            f"  Config  {settings.path}\n"
            f"  Log     {run.log.path}"
        )
        with running_node(
            run,
            head=head,
            is_head=True,
            address=head.host,
            memory=memory,
            token=token,
            environment=environment,
        ) as node:
            application = Application(node, run.log)
            try:
                if _wait_for_head(run, node, head, token):
                    application.deploy(head, settings.for_serve())
                    run.log.say(join_instructions(head))
                    watch(run, application, settings, keys, head)
                    run.log.say("Stopping once running requests end. Ctrl-C again stops now.")
                    _wait_for_requests(run, settings, keys)
            finally:
                grace_s = REMOVAL_S if run.stopping else 0
                application.driver.stop(grace_s=grace_s, force_stop=lambda: run.force_stop)
        run.log.say("Stopped.")


class Application:
    """The Serve application, as its driver process reports it."""

    def __init__(self, node: RunningNode, log: CommandLog) -> None:
        self._node = node
        self._log = log
        self._failure = ""
        self.driver = ChildProcess(
            "mlx_fleet.cli.node.deployer",
            [],
            environment=node.environment,
            folder=node.folder,
            on_line=self._read,
        )

    def deploy(self, head: HostPort, serve_config: dict[str, Any]) -> None:
        self.driver.send(json.dumps({"address": str(head), "config": serve_config}))

    def check(self, *, starting: bool) -> None:
        """Raise if Ray has stopped, or if Serve refuses the config of a `starting` fleet."""
        if self._failure and starting:
            raise CommandError(f"The deployment failed. {self._failure}")
        if not self._node.process.is_running() or not self.driver.is_running():
            raise CommandError(f"Ray stopped unexpectedly:\n{self._log.last_lines()}")

    def _read(self, line: str) -> None:
        if statistics := _REQUEST_STATS.search(line):
            self._log.say(statistics.group())
            return
        self._log.record(line)
        if line.startswith(FAILURE_MARK):
            with contextlib.suppress(ValueError):
                line = json.loads(line.removeprefix(FAILURE_MARK))
            self._failure = f"{plain(line)}\nThe full log is {self._log.path}."


def watch(
    run: Run, application: Application, settings: Settings, keys: list[str], head: HostPort
) -> None:
    """Print the fleet's changes. Until it is ready, the failure of all models ends the command."""
    announced, reason = False, ""
    workers: dict[str, str] = {}
    with progress.connect(settings, keys) as client:
        while not run.stopping:
            application.check(starting=not announced)
            if now := progress.look(client):
                health = now.health
                if health.failed and not announced:
                    raise CommandError(f"The deployment failed. {plain(health.reason)}")
                for line in progress.changes(workers, now.workers):
                    run.log.say(line)
                if health.reason != reason and not now.is_loading:
                    reason = health.reason
                    if reason:
                        run.log.say(reason)
                if now.is_ready and not announced:
                    run.log.say(_endpoints(settings, head))
                    announced = True
                workers = now.workers
            run.pause(2 if announced else 0.5)


def head_address() -> str:
    """The head's default address. Setting Ray's own cluster variable to 0 asks for loopback."""
    alone = os.environ.get(CLUSTER_VARIABLE, "").lower() in ("0", "false")
    return LOOPBACK if alone else next(iter(local_addresses()), LOOPBACK)


def listening_endpoints(settings: Settings, ray_port: int) -> dict[str, HostPort]:
    return {
        "--http-port": HostPort(settings.host, settings.http_port),
        "--grpc-port": HostPort("0.0.0.0", settings.grpc_port),
        "--ray-port": HostPort("0.0.0.0", ray_port),
    }


def check_model_folders(settings: Settings) -> None:
    """Refuse a config all of whose models are missing folders. One alone does not stop others."""
    folders = [model.model for model in settings.fleet.models]
    if all(f.startswith("/") and not os.path.isdir(f) for f in folders):  # noqa: PTH112
        raise CommandError(f"The model folder {folders[0]} does not exist.")


def join_instructions(head: HostPort) -> str:
    target = head.host if head.port == options.DEFAULT_RAY_PORT and ":" not in head.host else head
    lines = [
        "To add a Mac, run this there, and paste the token from "
        f"{token_file.token_path()} when asked:",
        f"  mlx-fleet join {target}",
    ]
    if ipaddress.ip_address(head.host).is_loopback:
        lines.append("Only this machine can reach that address. --node-ip chooses another.")
    elif others := [f"{ip} ({name})" for ip, name in local_addresses().items() if ip != head.host]:
        lines.append(f"For Macs on another link, restart with --node-ip {' or '.join(others)}.")
    return "\n".join(lines)


def _wait_for_head(run: Run, node: RunningNode, head: HostPort, token: str) -> bool:
    deadline = time.monotonic() + START_TIMEOUT_S
    while not run.stopping:
        if not node.process.is_running() or time.monotonic() > deadline:
            node.process.stop(grace_s=0)
            raise CommandError(f"Ray could not start:\n{run.log.last_lines()}")
        with contextlib.suppress(UnreachableError):
            if ask_head(head, token).has(node.launch):
                return True
        run.pause(0.2)
    return False


def _wait_for_requests(run: Run, settings: Settings, keys: list[str]) -> None:
    deadline = time.monotonic() + DRAIN_S
    with progress.connect(settings, keys) as client:
        while not run.force_stop and time.monotonic() < deadline:
            # A worker's load is reported with a delay, so the pause comes first.
            time.sleep(1)
            if not (now := progress.look(client)) or not now.is_busy:
                return


def _endpoints(settings: Settings, head: HostPort) -> str:
    url = progress.base_url(settings, outside_address=head.host)
    grpc_host = LOOPBACK if settings.host in (LOOPBACK, "localhost") else head.host
    return (
        "Ready.\n"
        f"  OpenAI API     {url}/v1\n"
        f"  Anthropic API  {url}\n"
        f"  gRPC           {HostPort(grpc_host, settings.grpc_port)}\n"
        f"  Status page    {url}/"
    )
