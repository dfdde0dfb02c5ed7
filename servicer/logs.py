"""The logging setup of a server process."""

import logging
import sys

STATISTICS_LOGGER = "mlx_fleet.request_stats"


def configure_logging() -> None:
    """Send request statistics to standard output as bare JSON, and other logs to standard error."""
    # In a replica, Serve has pointed sys.stdout and sys.stderr at its own log files.
    for name, stream, line_format in (
        (STATISTICS_LOGGER, sys.__stdout__, "%(message)s"),
        ("servicer", sys.__stderr__, "mlx-fleet: %(message)s"),
        ("deployments", sys.__stderr__, "mlx-fleet: %(message)s"),
    ):
        handler = logging.StreamHandler(stream)
        handler.setFormatter(logging.Formatter(line_format))
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(logging.INFO)
        logger.propagate = False
