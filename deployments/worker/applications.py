"""Each worker is a Serve application with no route and one replica, which Serve keeps alive."""

import re
import secrets
from typing import Any

from ray import serve

from deployments.ledger import Assignment
from deployments.ray_internals import PinningRouter
from deployments.replica_settings import LOGGING, REPLICA_ENVIRONMENT, UNLIMITED
from deployments.worker.kv_transfer import KVPeerAddress
from deployments.worker.replica import LEASE_S


def new_name(fleet: str, model: str) -> str:
    return f"{fleet}-{_readable(model)}-{secrets.token_hex(4)}"


def start(worker_class: type, assignment: Assignment, fleet: str) -> None:
    """This blocks until Serve has taken the order."""
    deployment: Any = serve.deployment(
        worker_class,
        name=_deployment_name(assignment),
        max_ongoing_requests=UNLIMITED,
        request_router_config={"request_router_class": PinningRouter},
        health_check_period_s=2,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=LEASE_S + 5,
        logging_config=LOGGING,
        ray_actor_options={
            "num_cpus": 0,
            # For the cluster's other applications to see.
            "memory": assignment.shares[0].memory_request,
            "label_selector": {"ray.io/node-id": assignment.shares[0].node},
            "runtime_env": {"env_vars": REPLICA_ENVIRONMENT},
        },
    )
    bound = deployment.bind(assignment.config, fleet, assignment.shares)
    serve.run_many(
        [serve.RunTarget(bound, name=assignment.id, route_prefix=None)],
        wait_for_ingress_deployment_creation=False,
        wait_for_applications_running=False,
    )


def stop(assignment: Assignment) -> None:
    serve.delete(assignment.id, _blocking=False)


def handle_of(assignment: Assignment) -> Any:
    name = _deployment_name(assignment)
    return serve.get_deployment_handle(name, assignment.id, _check_exists=False)


def address_of(assignment: Assignment, machine: str) -> KVPeerAddress:
    return KVPeerAddress(machine, assignment.id, _deployment_name(assignment))


def faults() -> dict[str, str]:
    """For each application that exists, why Serve has given up on it, if it has. This blocks."""
    return {name: fault_of(status) for name, status in serve.status().applications.items()}


def fault_of(application: Any) -> str:
    if application.status != "DEPLOY_FAILED":
        return ""
    parts = application.deployments.values()
    messages = [part.message for part in parts if part.status == "DEPLOY_FAILED"]
    return last_error("\n".join(messages) or application.message) or "Serve gives no reason."


def last_error(message: str) -> str:
    """The exception at the end of a message that holds tracebacks."""
    return re.split(r"^\s+.*\n", message.strip() + "\n", flags=re.MULTILINE)[-1].strip() or message


def _deployment_name(assignment: Assignment) -> str:
    return f"worker-{_readable(assignment.config.name)}"


def _readable(model: str) -> str:
    """Serve forbids some characters in a name."""
    return re.sub(r"[^A-Za-z0-9.]+", "-", model.rpartition("/")[2])[:40]
