"""Tries a client's schemas and grammar before any worker does, and remembers the results."""

import asyncio
import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from cachetools import LRUCache

from servicer import spawning
from servicer.processing.fields import Json
from servicer.processing.served_model import ServedModel
from servicer.processing.structured_output.compile_process import TOO_LARGE, TOO_SLOW
from servicer.processing.structured_output.grammar import grammar_vocabulary
from servicer.processing.structured_output.matcher import new_matcher
from servicer.processing.structured_output.schema_reading import pointer
from servicer.protocol import limits
from servicer.protocol.errors import InternalError, InvalidRequestError, UnavailableError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

REMEMBERED_BYTES = 16 * limits.MIB
_PROGRAM = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from servicer.processing.structured_output.compile_process import main; main()"
)
_CRASHES = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT, -signal.SIGILL)

# Each answer as JSON, by the digest of its question and the cache salt. Without the salt, a quick
# reply would tell a caller that another had sent the same schema.
_answers = LRUCache[bytes, str](REMEMBERED_BYTES, getsizeof=lambda answer: len(answer) + 256)
_answers_lock = threading.Lock()
# Slow schemas wait for each other, and leave the shared threads to other requests.
_compilers = ThreadPoolExecutor(2, "schema")


@dataclass(frozen=True, slots=True)
class Unenforced:
    keyword: str
    pointer: str
    reason: str


@dataclass(frozen=True, slots=True)
class Fitted:
    schema: Json
    unenforced: list[Unenforced]


async def fit_schemas(schemas: Sequence[str], param: str, cache_salt: str) -> list[Fitted]:
    """Each schema, given as JSON, without what a grammar cannot enforce."""

    def fit(unknown: list[str], deadline: float) -> Any:
        return _run_trial({"schemas": unknown}, deadline, param)

    def read(schema: Json, out: list[Any]) -> Fitted:
        return Fitted(schema, [Unenforced(key, pointer(path), why) for path, key, why in out])

    answers = await _remembered(f"schema {cache_salt}", schemas, fit)
    return await asyncio.to_thread(lambda: [read(*json.loads(answer)) for answer in answers])


async def check_grammar(model: ServedModel, grammar: str, param: str, cache_salt: str) -> None:
    """Raise unless the grammar compiles within the limits, and allows some answer."""

    def find_fault(unknown: list[str], deadline: float) -> list[str]:
        if fault := _run_trial({"grammar": grammar}, deadline, param):
            return [fault[:500]]
        matcher = new_matcher(grammar_vocabulary(model), grammar)
        matcher.compute_bitmask()
        fault = matcher.get_error()[:500]
        return ["no text matches it." if fault.startswith("NoExtension") else fault]

    (answer,) = await _remembered(f"{model.facts.folder} {cache_salt}", [grammar], find_fault)
    if fault := json.loads(answer):
        raise InvalidRequestError(f"{param} does not compile: {fault}", param)


async def _remembered(
    topic: str, questions: Sequence[str], ask: Callable[[list[str], float], list[Any]]
) -> list[str]:
    keys = [hashlib.sha256(ascii((topic, question)).encode()).digest() for question in questions]
    deadline = time.monotonic() + limits.SCHEMA_WAIT_S

    def recall() -> dict[bytes, str]:
        with _answers_lock:
            return {key: _answers[key] for key in keys if key in _answers}

    def find_out() -> dict[bytes, str]:
        # An earlier request in the queue may have brought the same schema.
        known = recall()
        unknown = {
            k: question for k, question in zip(keys, questions, strict=True) if k not in known
        }
        if unknown:
            answers = map(json.dumps, ask(list(unknown.values()), deadline))
            known |= zip(unknown, answers, strict=True)
            with _answers_lock:
                _answers.update(known)
        return known

    if len(known := recall()) < len(set(keys)):
        known = await asyncio.get_running_loop().run_in_executor(_compilers, find_out)
    return [known[key] for key in keys]


def _run_trial(job: Json, deadline: float, param: str) -> Any:
    busy = UnavailableError("The server is too busy to compile the schema now. Try again shortly.")
    if (left := deadline - time.monotonic()) <= 0:
        raise busy
    job = {**job, "seconds": limits.SCHEMA_COMPILE_S, "bytes": limits.SCHEMA_COMPILE_BYTES}
    try:
        trial = spawning.run(
            [sys.executable, "-P", "-c", _PROGRAM, str(Path(__file__).parents[3])],
            input=json.dumps(job).encode(),
            # Idle BLAS threads spin, which would count as the schema's time.
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            capture_output=True,
            timeout=left,
            check=False,
        )
    except (subprocess.TimeoutExpired, OSError):
        raise busy from None
    if trial.returncode == 0:
        return json.loads(trial.stdout)
    if trial.returncode == TOO_SLOW:
        fault = f"it takes more than the limit of {limits.SCHEMA_COMPILE_S} s"
    elif trial.returncode in (TOO_LARGE, *_CRASHES):
        size = limits.SCHEMA_COMPILE_BYTES // limits.MIB
        fault = f"its references nest too deeply, or it needs more than the limit of {size} MiB"
    elif trial.returncode < 0:  # as when the system runs out of memory
        raise busy
    else:
        logger.error("The trial of a schema failed: %r", trial.stderr[-2000:])
        raise InternalError("The server failed while it compiled the schema.")
    raise InvalidRequestError(f"{param} does not compile: {fault}. Simplify it.", param)
