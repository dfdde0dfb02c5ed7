"""Compiles a client's schemas and grammar in a subprocess, before any worker sees them.

The results are cached.
"""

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
from typing import Any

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


CACHE_BYTES = 16 * limits.MIB
_PROGRAM = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from servicer.processing.structured_output.compile_process import main; main()"
)
_CRASHES = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT, -signal.SIGILL)

# Each result as JSON, keyed by a digest of the input and the cache salt. Without the salt, a fast
# reply would tell one caller that another had sent the same schema.
_cache = LRUCache[bytes, str](CACHE_BYTES, getsizeof=lambda result: len(result) + 256)
_cache_lock = threading.Lock()
# A separate pool, so that slow schemas do not occupy the threads that other requests need.
_compilers = ThreadPoolExecutor(2, "schema")


@dataclass(frozen=True, slots=True)
class UnenforcedKeyword:
    """A schema keyword that no grammar can enforce, with its JSON pointer and the reason."""

    keyword: str
    pointer: str
    reason: str


@dataclass(frozen=True, slots=True)
class FittedSchema:
    """A schema that llguidance can compile, and the keywords that were removed from it."""

    schema: Json
    unenforced: list[UnenforcedKeyword]


async def fit_schemas(schemas: Sequence[str], param: str, cache_salt: str) -> list[FittedSchema]:
    """Remove from each schema, given as JSON text, the keywords that a grammar cannot enforce."""

    def fit(uncached: list[str], deadline: float) -> Any:
        return _run_compiler({"schemas": uncached}, deadline, param)

    def read(schema: Json, removed: list[Any]) -> FittedSchema:
        return FittedSchema(
            schema, [UnenforcedKeyword(key, pointer(path), reason) for path, key, reason in removed]
        )

    results = await _cached(f"schema {cache_salt}", schemas, fit)
    return await asyncio.to_thread(lambda: [read(*json.loads(result)) for result in results])


async def check_grammar(model: ServedModel, grammar: str, param: str, cache_salt: str) -> None:
    """Raise unless the grammar compiles within the limits and matches some output."""

    def find_error(uncached: list[str], deadline: float) -> list[str]:
        if error := _run_compiler({"grammar": grammar}, deadline, param):
            return [error[:500]]
        matcher = new_matcher(grammar_vocabulary(model), grammar)
        matcher.compute_bitmask()
        error = matcher.get_error()[:500]
        return ["no text matches it." if error.startswith("NoExtension") else error]

    namespace = f"{model.facts.folder} {model.revision_digest} {cache_salt}"
    (result,) = await _cached(namespace, [grammar], find_error)
    if error := json.loads(result):
        raise InvalidRequestError(f"{param} does not compile: {error}", param)


async def _cached(
    namespace: str, inputs: Sequence[str], compute: Callable[[list[str], float], list[Any]]
) -> list[str]:
    """Return the JSON result for each input, and call `compute` for those that are not cached.

    `compute` runs in the compiler pool, and is given the uncached inputs and a deadline.
    """
    keys = [hashlib.sha256(ascii((namespace, text)).encode()).digest() for text in inputs]
    deadline = time.monotonic() + limits.SCHEMA_WAIT_S

    def lookup() -> dict[bytes, str]:
        with _cache_lock:
            return {key: _cache[key] for key in keys if key in _cache}

    def compute_missing() -> dict[bytes, str]:
        # An earlier request in the queue may have compiled the same schema meanwhile.
        cached = lookup()
        uncached = {k: text for k, text in zip(keys, inputs, strict=True) if k not in cached}
        if uncached:
            results = map(json.dumps, compute(list(uncached.values()), deadline))
            cached |= zip(uncached, results, strict=True)
            with _cache_lock:
                _cache.update(cached)
        return cached

    cached = lookup()
    if len(cached) < len(set(keys)):
        cached = await asyncio.get_running_loop().run_in_executor(_compilers, compute_missing)
    return [cached[key] for key in keys]


def _run_compiler(job: Json, deadline: float, param: str) -> Any:
    """Run one job in a new `compile_process`, and return its result."""
    busy = UnavailableError("The server is too busy to compile the schema now. Try again shortly.")
    if (seconds_left := deadline - time.monotonic()) <= 0:
        raise busy
    job = {**job, "seconds": limits.SCHEMA_COMPILE_S, "bytes": limits.SCHEMA_COMPILE_BYTES}
    try:
        process = spawning.run(
            [sys.executable, "-P", "-c", _PROGRAM, str(Path(__file__).parents[3])],
            input=json.dumps(job).encode(),
            # Idle BLAS threads spin, which would count as the schema's time.
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            capture_output=True,
            timeout=seconds_left,
            check=False,
        )
    except (subprocess.TimeoutExpired, OSError):
        raise busy from None
    if process.returncode == 0:
        return json.loads(process.stdout)
    if process.returncode == TOO_SLOW:
        error = f"it takes more than the limit of {limits.SCHEMA_COMPILE_S} s"
    elif process.returncode in (TOO_LARGE, *_CRASHES):
        size = limits.SCHEMA_COMPILE_BYTES // limits.MIB
        error = f"its references nest too deeply, or it needs more than the limit of {size} MiB"
    elif process.returncode < 0:  # killed by a signal, as when the system runs out of memory
        raise busy
    else:
        logger.error("The schema compiler process failed: %r", process.stderr[-2000:])
        raise InternalError("The server failed while it compiled the schema.")
    raise InvalidRequestError(f"{param} does not compile: {error}. Simplify it.", param)
