"""The environment that keeps Ray on loopback."""

import os
import sys
from pathlib import Path


def loopback_environment(scratch: Path) -> dict[str, str]:
    """A full environment for a process that starts Ray. Keep `scratch` short: sockets go in it."""
    home = scratch / "home"
    home.mkdir(parents=True, exist_ok=True)
    # Without this file, Ray's head asks cloud metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    dropped = ("RAY_ADDRESS", "XDG_CACHE_HOME")
    inherited = {name: value for name, value in os.environ.items() if name not in dropped}
    return {
        "HF_HOME": str(cache / "huggingface"),
        **inherited,
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RAY_TMPDIR": str(scratch),
        "RAY_USAGE_STATS_ENABLED": "0",
        # With 1, Ray finds its own address by a route look-up toward a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
