"""Where the server's own log lines go."""

import logging
import sys

STATISTICS_LOGGER = "mlx_fleet.request_stats"


def configure_logging() -> None:
    """Request statistics go to standard output as bare JSON, and the rest to standard error."""
    for name, stream, form in (
        (STATISTICS_LOGGER, sys.stdout, "%(message)s"),
        ("servicer", sys.stderr, "mlx-fleet: %(message)s"),
        ("deployments", sys.stderr, "mlx-fleet: %(message)s"),
    ):
        handler = logging.StreamHandler(stream)
        handler.setFormatter(logging.Formatter(form))
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(logging.INFO)
        logger.propagate = False
