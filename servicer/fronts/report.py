"""The status report behind /status, the page, the terminal view, gRPC and the Python client."""

import time
from dataclasses import asdict
from typing import Any

from servicer.access import OPERATOR, Identity
from servicer.protocol.status import WorkerStatus
from servicer.service import Service


def status_report(service: Service, reader: Identity = OPERATOR) -> dict[str, Any]:
    """Plain JSON data. It holds no key, prompt or output."""
    health, fleet, monitor = service.health(), service.backend.status(), service.monitor
    workers = sorted(fleet.workers, key=lambda w: (w.machine.name, w.model, w.worker_id))
    return {
        "serving": health.serving,
        "reason": health.reason,
        "failed": health.failed,
        "timestamp_s": time.time(),
        "uptime_s": service.uptime_s,
        "models": [_model(service, name, workers) for name in service.catalog.names],
        "workers": [_worker(worker) for worker in workers],
        "idle_machines": [asdict(machine) for machine in fleet.idle_machines],
        "drained": list(fleet.drained),
        "absent": list(fleet.absent),
        "events": [asdict(event) for event in fleet.events],
        "active_requests": service.active_requests,
        "generated_tokens": monitor.generated_tokens,
        "requests_by_outcome": dict(monitor.outcomes),
        "recent_requests": monitor.recent(reader),
        "caller": reader.name,
        "callers": [
            {"name": name or None, **vars(tally), "requests": dict(tally.requests)}
            for name, tally in sorted(monitor.callers.items())
        ],
        "history": monitor.history.report(),
    }


def _worker(worker: WorkerStatus) -> dict[str, Any]:
    shards = [{**asdict(shard), "layers": list(shard.layers)} for shard in worker.shards]
    return {**asdict(worker), "shards": shards}


def _model(service: Service, name: str, workers: list[WorkerStatus]) -> dict[str, Any]:
    model = service.catalog.opened(name)
    chat = model.optional_chat if model else None
    return {
        "name": name,
        **asdict(service.model_health(name)),
        **service.abilities(name, workers),
        "format": chat.format.name if chat else None,
        "warning": chat.warning if chat else "",
    }
