"""Checks whether any worker of a model takes images. The service and the router both use it."""

from collections.abc import Iterable

from servicer.protocol.status import WorkerStatus, joined_names


def why_no_worker_takes_images(workers: Iterable[WorkerStatus]) -> str:
    """The reason why none of a model's serving workers takes images.

    It is empty if one of them does, or if no worker is serving.
    """
    serving = [worker for worker in workers if worker.state == "serving"]
    if not serving or any(worker.takes_images for worker in serving):
        return ""
    return f"On {joined_names(serving[0].machines)}: {serving[0].detail}"
