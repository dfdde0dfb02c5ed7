"""The Ray driver on a head. It runs `serve run`, relays logs, and reports a failed deployment.

Each line of standard input is an order in JSON: the head's `address` with a `config`, any later
`config`, or `delete`. When that input closes it exits, and leaves the application to other Macs.
"""

import contextlib
import json
import os
import queue
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import yaml

FAILURE_MARK = "mlx-fleet deployment failed: "
POLL_S = 1


def main() -> None:
    orders = queue.SimpleQueue[dict[str, Any]]()
    threading.Thread(target=_read_orders, args=(orders,), daemon=True).start()
    import ray
    from ray import serve

    from deployments.ray import internals
    from deployments.ray.runtime import fault_of

    # The imports above overlap with the start of the head, after which the order comes.
    order = orders.get()
    ray.init(address=order["address"], namespace="serve")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "serve_config.yaml"
        path.write_text(yaml.safe_dump(order["config"]))
        internals.run_config_file(path)

    name, reported = order["config"]["applications"][0]["name"], ""
    while "delete" not in order:
        with contextlib.suppress(queue.Empty):
            if "config" in (order := orders.get(timeout=POLL_S)):
                internals.submit_config(order["config"])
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
    serve.delete(name)


def _read_orders(orders: queue.SimpleQueue[dict[str, Any]]) -> None:
    for line in sys.stdin:
        orders.put(json.loads(line))
    os._exit(0)


if __name__ == "__main__":
    main()
