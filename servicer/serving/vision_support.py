"""Whether images have a worker to go to, as the service and the ingress both ask."""

from collections.abc import Iterable

from servicer.protocol.status import WorkerStatus, joined_names


def why_no_worker_takes_images(workers: Iterable[WorkerStatus]) -> str:
    """Why none of a model's serving workers takes images. Empty if one does, or if none serves."""
    serving = [worker for worker in workers if worker.state == "serving"]
    if not serving or any(worker.takes_images for worker in serving):
        return ""
    return f"On {joined_names(serving[0].machines)}: {serving[0].detail}"
