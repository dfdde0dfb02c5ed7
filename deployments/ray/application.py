"""The Serve application of the config: an ingress, whose controller starts the workers."""

from importlib import metadata
from typing import Any

from ray import serve

from deployments.ray import internals
from deployments.ray.ingress import Ingress
from deployments.ray.nodes import resize_node_of_serve_run
from deployments.ray.settings import LOGGING, REPLICA_ENVIRONMENT, UNLIMITED
from deployments.worker.replica import Worker
from servicer.config import FleetConfig
from servicer.keys import configured_keys, shareable_args

INGRESS_DRAIN_S = 120


def build_application(config: FleetConfig, worker_class: type = Worker) -> serve.Application:
    configured_keys(config)  # refuses a keys file that cannot be read
    resize_node_of_serve_run()
    args = shareable_args(config)
    ingress: Any = serve.deployment(
        serve.ingress()(Ingress),
        name="ingress",
        user_config=args,
        max_ongoing_requests=UNLIMITED,
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=INGRESS_DRAIN_S,
        logging_config=LOGGING,
        ray_actor_options={
            "num_cpus": 0,
            "resources": {internals.HEAD_RESOURCE: 0.001},
            "runtime_env": {"env_vars": REPLICA_ENVIRONMENT},
        },
    )
    code = f"{metadata.version('mlx-fleet')} {worker_class.__module__}.{worker_class.__name__}"
    internals.keep_replicas_of_version(ingress, code)
    application: serve.Application = ingress.bind(args, worker_class, code)
    return application
