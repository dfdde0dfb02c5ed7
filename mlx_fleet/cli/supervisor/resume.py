"""Where a supervisor goes on after an upgrade."""

import os

from mlx_fleet.cli.errors import exiting_on_errors
from mlx_fleet.cli.node import token_file
from mlx_fleet.cli.supervisor.loop import supervise
from mlx_fleet.cli.supervisor.options import SupervisorOptions
from mlx_fleet.cli.supervisor.upgrade import OPTIONS_VARIABLE

if __name__ == "__main__":
    with exiting_on_errors():
        options = SupervisorOptions.model_validate_json(os.environ.pop(OPTIONS_VARIABLE))
        supervise(options, token_file.known_token())
