"""Makes the report that an ingress gives its supervisor."""

from deployments.ingress.ports import DirectPorts
from deployments.router.router import Router
from deployments.supervision import IngressReport
from servicer.entrypoints.admin.status import worker_json
from servicer.serving.service import Service


def report_of(service: Service, router: Router, ports: DirectPorts, node: str) -> IngressReport:
    names, registry = service.registry.names, service.registry
    held_bytes, is_redundant = router.holdings(node)
    loaded = [name for name in names if registry.opened(name) and router.has_ready_replica(name)]
    return IngressReport(
        is_listening=ports.are_open,
        listen_error=ports.error,
        is_idle=not service.active_requests,
        is_finished=ports.are_finished and not service.active_requests,
        models=tuple(names),
        loaded=tuple(loaded),
        blocked=tuple(name for name in names if router.health(name).awaits_handover),
        held_bytes=held_bytes,
        is_redundant=is_redundant,
        is_ready=service.is_ready,
        reason=service.health().reason,
        have_all_failed=all(service.model_health(name).failed for name in names),
        workers=[{**worker_json(worker), "load": None} for worker in router.status().workers],
    )
