"""The ClusterRuntime on Ray. Each replica is a Serve application with no route and one process."""

import asyncio
import contextlib
import pickle
import re
import time
from collections.abc import Mapping
from typing import Any

from ray import serve

from deployments import timeouts
from deployments.controller.runtime import Node
from deployments.ray import internals, nodes
from deployments.ray.settings import LOGGING, REPLICA_ENVIRONMENT, UNLIMITED
from deployments.ray.worker_client import RayWorkerClient
from deployments.spec import ModelRevision, ReplicaSpec
from deployments.status import RouterDemand, RoutingTable
from deployments.worker.api import WorkerAddress, WorkerClient
from deployments.worker.model_distribution import resolve_revision
from servicer.config import ModelConfig
from servicer.engine.kv_transfer import retention
from servicer.machine import this_machine
from servicer.protocol.status import Machine

# It is part of each key, so that a release never reads another's state. That state lasts only as
# long as the Ray cluster, and its workers end by themselves.
STATE_FORMAT = 3
DESCRIBE_TIMEOUT_S = 90
SWEEP_TIMEOUT_S = 20


def _sweep(owner: str, kept: Mapping[str, str]) -> int:
    return retention.sweep(owner, kept, takes_unowned=True)


class StateStore:
    """The routing table and the routers' demand, in the head's memory. Every method blocks."""

    def __init__(self, fleet: str) -> None:
        self._prefix = f"{STATE_FORMAT}/{fleet}/"

    def read_table(self) -> RoutingTable | None:
        stored = internals.read_value(self._prefix + "table")
        return pickle.loads(stored) if stored else None

    def write_table(self, table: RoutingTable) -> None:
        internals.store_value(self._prefix + "table", pickle.dumps(table))

    def read_demands(self) -> list[RouterDemand]:
        """The demand of each router that has reported within its lease."""
        demands = []
        for key in internals.list_keys(self._prefix + "router/"):
            with contextlib.suppress(EOFError):
                written_at, demand = pickle.loads(internals.read_value(key))
                if time.time() < written_at + timeouts.ROUTER_LEASE_S:
                    demands.append(demand)
                else:
                    internals.delete_value(key)
        return demands

    def write_demand(self, demand: RouterDemand) -> None:
        key = f"{self._prefix}router/{demand.router}"
        internals.store_value(key, pickle.dumps((time.time(), demand)))


class RayRuntime:
    """Carries out the controller's calls for the fleet whose ingress is the application `fleet`."""

    def __init__(self, fleet: str, worker_class: type, code: str) -> None:
        self.code, self.store = code, StateStore(fleet)
        self._fleet, self._worker_class = fleet, worker_class

    async def live_nodes(self) -> list[Node]:
        return await asyncio.to_thread(nodes.live_nodes)

    async def describe_node(self, node: Node) -> Machine:
        describing = nodes.run_on(node.id, this_machine, exits=True)
        return await asyncio.wait_for(describing, DESCRIBE_TIMEOUT_S)

    async def resolve(self, config: ModelConfig) -> ModelRevision:
        return await resolve_revision(config, self.code)

    async def applications(self) -> dict[str, str]:
        status = await asyncio.to_thread(serve.status)
        return {name: fault_of(own) for name, own in status.applications.items()}

    async def start_replica(self, replica: ReplicaSpec) -> None:
        deployment: Any = serve.deployment(
            self._worker_class,
            name=address_of(replica).deployment,
            max_ongoing_requests=UNLIMITED,
            request_router_config={"request_router_class": internals.PinningRouter},
            health_check_period_s=2,
            health_check_timeout_s=10,
            graceful_shutdown_wait_loop_s=0.5,
            graceful_shutdown_timeout_s=timeouts.ROUTER_LEASE_S + 5,
            logging_config=LOGGING,
            ray_actor_options={
                "num_cpus": 0,
                # For the cluster's other applications to see.
                "memory": replica.ranks[0].memory_request,
                "label_selector": {"ray.io/node-id": replica.ranks[0].node},
                "runtime_env": {"env_vars": REPLICA_ENVIRONMENT},
            },
        )
        target = serve.RunTarget(
            deployment.bind(replica, self._fleet), replica.id, route_prefix=None
        )
        await asyncio.to_thread(
            serve.run_many,
            [target],
            wait_for_ingress_deployment_creation=False,
            wait_for_applications_running=False,
        )

    async def delete_application(self, name: str) -> None:
        await asyncio.to_thread(internals.delete_application, name)

    def connect(self, replica: ReplicaSpec) -> WorkerClient:
        return RayWorkerClient(address_of(replica))

    async def sweep_disk_cache(self, node: str, kept: Mapping[str, str]) -> int:
        sweeping = nodes.run_on(node, _sweep, f"application {self._fleet}", kept, exits=True)
        return await asyncio.wait_for(sweeping, SWEEP_TIMEOUT_S)

    async def publish(self, table: RoutingTable) -> None:
        await asyncio.to_thread(self.store.write_table, table)


def address_of(replica: ReplicaSpec) -> WorkerAddress:
    deployment = f"worker-{replica.id.rpartition('_')[2]}"
    return WorkerAddress(replica.id, deployment, replica.ranks[0].machine.name)


def fault_of(application: Any) -> str:
    """Why Serve has given up on an application, if it has."""
    if application.status != "DEPLOY_FAILED":
        return ""
    parts = application.deployments.values()
    messages = [part.message for part in parts if part.status == "DEPLOY_FAILED"]
    return last_error("\n".join(messages) or application.message) or "Serve gives no reason."


def last_error(message: str) -> str:
    """The exception at the end of a message that holds tracebacks."""
    return re.split(r"^\s+.*\n", message.strip() + "\n", flags=re.MULTILINE)[-1].strip() or message
