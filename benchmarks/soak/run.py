"""Runs clients and upsets side by side, and reads the gauges after each upset."""

import contextlib
import itertools
import random
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from benchmarks.soak.gauges import Gauge
from benchmarks.soak.traffic import CUT, StreamCutError, Visit

# After the last upset, for the last answers.
PATIENCE_S = 300
# A client rests for this many times as long as its last visit took, and for a second more. The Macs
# share this machine's cores, and a worker that gets none of them takes minutes to start.
REST = 4
CALM_S = 5


def soak(
    *,
    clients: Sequence[Visit],
    upsets: Mapping[str, Callable[[], object]],
    settle: Callable[[], object],
    check_at_rest: Callable[[], object],
    gauges: Mapping[str, Gauge],
    seconds: float,
) -> tuple[Counter[str], list[str]]:
    """How often each thing happened, and what went wrong. Each upset comes at least once.

    `settle` waits for a whole fleet, and `check_at_rest` is called when the clients have ended.
    """
    happened, problems, over = list[str](), list[str](), threading.Event()

    @contextlib.contextmanager
    def noting_failure() -> Iterator[None]:
        try:
            yield
        except StreamCutError:
            happened.append(CUT)
        except Exception as error:
            cause = " ".join("".join(traceback.format_exception_only(error)).split())
            problems.append(f"{time.strftime('%X')} {cause}"[:1000])
            print(problems[-1], flush=True)

    def keep_asking(visit: Visit, seed: int) -> None:
        chance, busy_s = random.Random(seed), 0.0
        while not over.wait(1 + min(REST * busy_s, 30)):
            started = time.monotonic()
            with noting_failure():
                for outcome in visit(chance):
                    happened.append(outcome)
            busy_s = time.monotonic() - started

    def read_gauges() -> None:
        time.sleep(CALM_S)
        for gauge in gauges.values():
            with noting_failure():
                gauge.samples.append(gauge.read())

    threads = [
        threading.Thread(target=keep_asking, args=(visit, seed), daemon=True)
        for seed, visit in enumerate(clients)
    ]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + seconds
    try:
        read_gauges()
        for number, name in enumerate(itertools.cycle(upsets)):
            if number >= len(upsets) and time.monotonic() > deadline:
                break
            print(time.strftime("%X"), name, flush=True)
            with noting_failure():
                upsets[name]()
                happened.append(f"upsets: {name}")
            time.sleep(3)  # for the ingresses to notice
            settle()
            read_gauges()
    except AssertionError:
        problems.append(f"the fleet did not recover: {traceback.format_exc()}")
    finally:
        over.set()
    deadline = time.monotonic() + PATIENCE_S
    for thread in threads:
        thread.join(deadline - time.monotonic())
    problems += ["a client hangs" for thread in threads if thread.is_alive()]
    with noting_failure():
        check_at_rest()
    for name, gauge in gauges.items():
        print(f"{name}:", *(f"{sample:.0f}" for sample in gauge.samples), flush=True)
    problems += [f"{name} grew: {gauge}" for name, gauge in gauges.items() if not gauge.holds]
    return Counter(happened), problems
