"""What the ingress and the workers are started with."""

from typing import Any

import ray

from deployments.ray.internals import NO_GRPC_PROXY

# These make a streamed message several times cheaper. User code then shares the replica's event
# loop, and must never block it.
REPLICA_ENVIRONMENT = {
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # Serve's own metrics are otherwise gathered ten times a second.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    # The default of 4 MiB is less than the largest request, or a long prompt's logprobs.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(256 << 20),
    # The ingress logs what happens to workers in plain words, and Serve's files keep the rest.
    "RAY_SERVE_LOG_TO_STDERR": "0",
    # Ray would set OMP_NUM_THREADS to 1, and a BLAS on the CPU would then use one core.
    "RAY_NUM_THREADS_ENV_VARS": "",
    **NO_GRPC_PROXY,
}
# Queues are bounded in the ingress, where a refusal can have the form of the client's API.
UNLIMITED = 100_000
LOGGING = {"log_level": "WARNING", "enable_access_log": False}

INGRESS = "ingress"
INGRESS_DRAIN_S = 120
INGRESS_OPTIONS: dict[str, Any] = {
    "name": INGRESS,
    "max_ongoing_requests": UNLIMITED,
    "health_check_period_s": 1,
    "graceful_shutdown_wait_loop_s": 0.5,
    "graceful_shutdown_timeout_s": INGRESS_DRAIN_S,
    "logging_config": LOGGING,
}


def replica_runtime_env() -> dict[str, Any]:
    """This process's runtime environment, which has the config's, with the replicas' variables.

    Serve gives the config's only to a deployment that has none of its own.
    """
    own = dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}
    return {**own, "env_vars": {**own.get("env_vars", {}), **REPLICA_ENVIRONMENT}}
