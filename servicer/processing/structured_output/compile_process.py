"""The process in which a client's schemas and grammars first meet the compiler.

A thread cannot be stopped, and a stack overflow in one ends the server. A process can do both.
It reads one job as JSON, and writes its answer as JSON.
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

TOO_SLOW, TOO_LARGE = 70, 71
# Less than any thread of a worker has.
STACK_BYTES = 2 << 20


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    job = json.load(sys.stdin.buffer)
    threading.stack_size(STACK_BYTES)
    unit = 1 if sys.platform == "darwin" else 1024
    start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    done = threading.Event()
    work = ThreadPoolExecutor(1).submit(_answer, job)
    work.add_done_callback(lambda _: done.set())
    # The processor's time, so that a busy machine is not held against the schema.
    while time.process_time() < job["seconds"]:
        if (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start) * unit > job["bytes"]:
            os._exit(TOO_LARGE)
        if done.wait(0.01):
            if isinstance(work.exception(), RecursionError):
                os._exit(TOO_LARGE)
            json.dump(work.result(), sys.stdout)
            return
    os._exit(TOO_SLOW)


def _answer(job: Json) -> Any:
    if "grammar" in job:
        failed, messages = LLMatcher.validate_grammar_with_warnings(job["grammar"])
        return messages[0] if failed else ""
    fits = (fit(json.loads(schema), job["seconds"] / 2) for schema in job["schemas"])
    return [(schema, [(*keyword, why) for keyword, why in out.items()]) for schema, out in fits]
