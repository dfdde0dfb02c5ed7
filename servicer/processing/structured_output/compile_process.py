"""The subprocess in which a client's schemas and grammars are first compiled.

A thread would not do: it cannot be stopped, and a stack overflow in it would end the server. The
process reads one job as JSON from stdin, and writes the result as JSON to stdout.
"""

import json
import os
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher

from servicer.processing.fields import Json
from servicer.processing.structured_output.schema_fitting import fit

# Exit codes.
TOO_SLOW, TOO_LARGE = 70, 71
# Smaller than the stack of any worker thread, so what compiles here compiles there too.
STACK_BYTES = 2 << 20


def main() -> None:
    """Run the job in a thread, and exit early if it exceeds its CPU time or memory limit."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    job = json.load(sys.stdin.buffer)
    threading.stack_size(STACK_BYTES)
    rss_unit = 1 if sys.platform == "darwin" else 1024
    initial_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    done = threading.Event()
    work = ThreadPoolExecutor(1).submit(_run_job, job)
    work.add_done_callback(lambda _: done.set())
    # CPU time, not wall time, so that a busy machine does not count against the schema.
    while time.process_time() < job["seconds"]:
        if (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_rss) * rss_unit > job[
            "bytes"
        ]:
            os._exit(TOO_LARGE)
        if done.wait(0.01):
            if isinstance(work.exception(), RecursionError):
                os._exit(TOO_LARGE)
            json.dump(work.result(), sys.stdout)
            return
    os._exit(TOO_SLOW)


def _run_job(job: Json) -> Any:
    if "grammar" in job:
        failed, messages = LLMatcher.validate_grammar_with_warnings(job["grammar"])
        return messages[0] if failed else ""
    results = []
    for text in job["schemas"]:
        schema, removed = fit(json.loads(text), job["seconds"] / 2)
        results.append((schema, [(*keyword, reason) for keyword, reason in removed.items()]))
    return results
