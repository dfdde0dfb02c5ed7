"""A `ray` command with which a plain `ray start --address` joins a cluster on loopback."""

import os
import shlex
import sys
from pathlib import Path


def with_ray_shim(environment: dict[str, str], folder: Path) -> dict[str, str]:
    """`environment`, from `loopback_environment`, with the shim first on its PATH."""
    folder.mkdir(parents=True, exist_ok=True)
    shim = folder / "ray"
    shim.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-P", __file__])} "$@"\n')
    shim.chmod(0o755)
    return {**environment, "PATH": f"{folder}{os.pathsep}{environment['PATH']}"}


if __name__ == "__main__":
    from ray._private import ray_constants, services
    from ray.scripts.scripts import main

    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda address=None: "127.0.0.1"
    main()
