"""The Ray driver behind `up`. It runs `serve run`, relays logs, and reports a failed deployment.

It reads one line of JSON from standard input, and drains the application when that closes.
"""

import json
import os
import select
import sys
import tempfile
from pathlib import Path

import yaml

FAILURE_MARK = "mlx-fleet deployment failed: "
POLL_S = 1


def main() -> None:
    import ray
    from ray import serve

    from deployments.ray import internals
    from deployments.ray.runtime import fault_of

    # The imports above overlap with the start of the head, after which the order comes.
    if not (line := sys.stdin.readline()):
        return
    order = json.loads(line)
    ray.init(address=order["address"], namespace="serve")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "serve_config.yaml"
        path.write_text(yaml.safe_dump(order["config"]))
        internals.run_config_file(path)

    name, reported = order["config"]["applications"][0]["name"], ""
    while not select.select([sys.stdin], [], [], POLL_S)[0]:
        try:
            application = serve.status().applications.get(name)
        except ray.exceptions.RayError as error:
            # Replicas go on serving while the controller restarts.
            print(f"Serve's status is not available: {error}")
            continue
        if application and (cause := fault_of(application)) not in ("", reported):
            reported = cause
            # One write keeps the line whole among those that Ray's threads print.
            os.write(1, f"\n{FAILURE_MARK}{json.dumps(cause)}\n".encode())
    # serve.shutdown() would stop the proxy first, and cut every running stream.
    serve.delete(name)


if __name__ == "__main__":
    main()
