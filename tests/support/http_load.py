"""A client that repeats some requests until its input closes, and prints a JSON line for each.

Usage: http_load.py URL KEY REQUESTS, where REQUESTS is JSON: a path and a body by name.
"""

import json
import os
import sys
import threading
import time

import httpx

PAUSE_S = 0.7
over = threading.Event()


def result_of(reply):
    body = reply.json()
    answer = body["choices"][0]["text"] if "choices" in body else len(body["data"][0]["embedding"])
    return {"answer": answer, "usage": body["usage"]}


def repeat(url, key, name, path, body):
    with httpx.Client(
        base_url=url, headers={"x-api-key": key}, timeout=200, trust_env=False
    ) as http:
        while not over.is_set():
            began, result = time.time(), {}
            try:
                reply = http.post(path, json=body)
                result = result_of(reply) if reply.is_success else {"error": reply.text}
            except httpx.HTTPError as error:
                result = {"error": repr(error)}
            result |= {"name": name, "at": began, "s": time.time() - began}
            os.write(1, f"{json.dumps(result)}\n".encode())
            over.wait(PAUSE_S)


if __name__ == "__main__":
    url, key, requests = sys.argv[1:]
    for name, (path, body) in json.loads(requests).items():
        threading.Thread(target=repeat, args=(url, key, name, path, body)).start()
    sys.stdin.read()
    over.set()
