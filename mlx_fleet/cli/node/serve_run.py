"""Runs Ray's `serve` command without the dashboard module that asks cloud metadata addresses.

Usage: python -m mlx_fleet.cli.node.serve_run serve run [OPTIONS OF serve run]
"""

import sys
from typing import Any
from unittest import mock

from ray._private import ray_constants, services
from ray.serve import scripts

# All but UsageStatsHead, which asks even when usage statistics are off.
DASHBOARD_MODULES = (
    *("DataHead", "EventHead", "JobHead", "MetricsHead", "NodeHead"),
    *("ReportHead", "ServeHead", "StateHead", "TaskEventsHead", "TrainHead"),
)


def main() -> None:
    start_process = services.start_ray_process

    def start(command: list[str], process_type: str, *args: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            command = [*command, f"--modules-to-load={','.join(DASHBOARD_MODULES)}"]
        return start_process(command, process_type, *args, **options)

    # The word "serve" stays on the command line, by which the fleet tells who started the node.
    program, *arguments = sys.argv[1:]
    with mock.patch.object(services, "start_ray_process", start):
        scripts.cli.main(arguments, prog_name=program)


if __name__ == "__main__":
    main()
