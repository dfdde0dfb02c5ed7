"""Mixed requests at every Mac's endpoint, while the fleet is broken and changed.

The first half keeps one head, so that a leak has time to show. In the second, the head is lost and
the network splits. It exits with 1 if anything went wrong.
"""

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from benchmarks.soak import gauges, models
from benchmarks.soak.books import Outages
from benchmarks.soak.run import soak
from benchmarks.soak.traffic import ISOLATED, Traffic, Visit
from benchmarks.soak.upsets import ABSENCE_S, NAP_S, SLEEP_S, Upsets
from servicer.config import CPU_MODEL
from tests.support.downloads import download
from tests.support.drafter_pairs import MARKERS
from tests.support.macs import Mac, Macs, running_macs
from tests.support.namespaces import ON_THE_SWITCH, is_on_the_switch
from tests.support.waiting import wait_until

KEYS = {"ann": "the-key-of-ann", "bo": "the-key-of-bo"}
SETTLE_S = 600
# The Macs share this machine's cores. On Linux, MLX would also run a C++ compiler in each worker.
SHARED_CORES = {"OPENBLAS_NUM_THREADS": "1", "MLX_DISABLE_COMPILE": "1"}
# The soak proves nothing about a feature whose metric stays at 0.
EVIDENCE = {
    "failovers": ("failovers_total", {}),
    "n-gram drafts accepted": ("spec_accepted_tokens_total", {"model": "tiny"}),
    "drafts of the MTP head accepted": ("spec_accepted_tokens_total", {"model": "mtp"}),
    "tokens from the disk cache": ("restored_tokens_total", {"source": "disk"}),
}
Plan = dict[str, Callable[[], object]]


def settle(macs: Macs, replicas: dict[str, int]) -> None:
    """Wait until the Macs are in one cluster, and each sees these replicas and no others."""

    def is_whole(mac: Mac) -> bool:
        workers = mac.fetch("/status")[1].get("workers", ())
        found = Counter((worker["model"], worker["state"]) for worker in workers)
        return found == {(model, "serving"): count for model, count in replicas.items()}

    def has_settled() -> bool:
        time.sleep(1)
        return macs.are_settled(macs.all) and all(map(is_whole, macs.all))

    wait_until(has_settled, SETTLE_S)


def reload(macs: Macs, replicas: dict[str, int], batch_size: int = 32) -> None:
    macs.write_config(**models.fleet_args(macs.config.parent, replicas, batch_size))
    macs.all[0].run("reload")
    settle(macs, replicas)


def upsets_under_one_head(macs: Macs, upsets: Upsets) -> Plan:
    head, *members = macs.all
    victims, sizes = itertools.cycle(members), itertools.cycle((16, 32))

    def mac_of(model: str) -> Mac:
        return next(mac for mac in macs.all[::-1] if mac.name in head.workers()[model])

    def kill_rank() -> None:
        for mac in macs.all:
            with contextlib.suppress(LookupError):
                return upsets.kill_process(mac, "PipelineRank")
        raise LookupError("no Mac runs a pipeline rank")

    return {
        "kill a worker": lambda: upsets.kill_process(next(victims), ":worker-tiny"),
        "a member sleeps": lambda: upsets.put_to_sleep(next(victims), SLEEP_S),
        "a member stalls": lambda: upsets.put_to_sleep(next(victims), NAP_S),
        "reload": lambda: reload(macs, models.WITH_ONE_HEAD, next(sizes)),
        "kill an MTP worker": lambda: upsets.kill_process(mac_of("mtp"), ":worker-mtp"),
        "kill a member": lambda: upsets.kill(next(victims)),
        "add and revoke a key": lambda: upsets.add_and_revoke_a_key(*members),
        "kill an encoder": lambda: upsets.kill_process(mac_of("embedder"), ":worker-embedder"),
        "freeze a worker": lambda: upsets.freeze_process(mac_of("vlm"), ":worker-vlm"),
        "kill a pipeline rank": kill_rank,
        "reload again": lambda: reload(macs, models.WITH_ONE_HEAD, next(sizes)),
        "drain a member": lambda: upsets.drain(next(victims)),
        "kill a member's ingress": lambda: upsets.kill_ingress(next(victims)),
    }


def upsets_of_any_mac(macs: Macs, upsets: Upsets) -> Plan:
    def member() -> Mac:
        return next(mac for mac in macs.all[::-1] if mac is not upsets.head)

    return {
        "kill the head's ingress": lambda: upsets.kill_ingress(upsets.head),
        "kill the head": lambda: upsets.kill(upsets.head, ABSENCE_S),
        "split a member off": lambda: upsets.split_off(member(), ABSENCE_S),
        "the head sleeps": lambda: upsets.put_to_sleep(upsets.head, ABSENCE_S),
        "split the head off": lambda: upsets.split_off(upsets.head, ABSENCE_S),
    }


def learn(traffic: Traffic) -> tuple[list[Visit], list[Visit]]:
    """The clients of the models that are everywhere, and those of the others."""
    traffic.warm_up("tiny")
    chats = traffic.learn_chats("tiny", (2, 20, 60))
    conversations = traffic.learn_conversations("tiny", models.CONVERSATIONS)
    everywhere = [
        *(traffic.chats("tiny", chats) for _ in range(2)),
        *(traffic.chats(name, traffic.learn_chats(name, [20])) for name in models.ADAPTERS),
        traffic.chats("mtp", traffic.learn_chats("mtp", [20], MARKERS[0])),
        traffic.chats("vlm", traffic.learn_chats("vlm", [20])),
        traffic.conversations("tiny", conversations),
        traffic.secrets("tiny"),
    ]
    others = [traffic.chats(model, chats) for model in ("split", "reloaded")]
    return everywhere, [*others, traffic.embeddings("embedder")]


def check_at_rest(macs: Macs, traffic: Traffic) -> None:
    """Nothing may be left running, and every Mac's usage must be that of the replies."""

    def is_idle() -> bool:
        reports = [mac.fetch("/status")[1] for mac in macs.all]
        loads = [worker["load"] for report in reports for worker in report["workers"]]
        is_busy = any(load["running"] or load["waiting"] for load in loads)
        return not (is_busy or any(report["active_requests"] for report in reports))

    def rows() -> list[list[dict[str, object]]]:
        return [mac.fetch("/v1/usage?since=2d")[1]["data"] for mac in macs.all]

    wait_until(is_idle, 30)
    wait_until(lambda: (own := rows()) == own[:1] * len(own), 40)
    assert not (differences := traffic.usage.differences(rows()[0])), differences


def run(macs: Macs, seconds: float) -> tuple[Counter[str], dict[str, gauges.Gauge], list[str]]:
    folder, outages = macs.config.parent, Outages()
    (folder / "keys.txt").write_text("".join(f"{key}  # {name}\n" for name, key in KEYS.items()))
    for mac in macs.all:
        mac.memory = "16GiB"
        mac.environment |= {"PYTHONPATH": str(gauges.CENSUS_FOLDER), **SHARED_CORES}
    # All at once, the workers' starts would keep each other past their deadlines.
    replicas = dict(itertools.islice(models.WITH_ONE_HEAD.items(), 1))
    head, *_ = macs.start(**models.fleet_args(folder, replicas))
    head.command.wait_for("Ready.")
    settle(macs, replicas)
    for name, count in list(models.WITH_ONE_HEAD.items())[1:]:
        print(time.strftime("%X"), "add", name, flush=True)
        reload(macs, replicas := replicas | {name: count})
    traffic, upsets = Traffic(macs.all, KEYS, outages), Upsets(macs, outages)
    print(time.strftime("%X"), "learn the answers", flush=True)
    everywhere, others = learn(traffic)

    watched = gauges.head_gauges(head) | gauges.fleet_gauges(macs.all)
    watched |= gauges.disk_gauges(macs.scratch, macs.all, models.DISK_CACHE_MB)
    counts, problems = soak(
        clients=everywhere + others,
        upsets=upsets_under_one_head(macs, upsets),
        settle=lambda: settle(macs, models.WITH_ONE_HEAD),
        check_at_rest=lambda: check_at_rest(macs, traffic),
        gauges=watched,
        seconds=seconds / 2,
    )
    for what, (name, labels) in EVIDENCE.items():
        counts[f"the head's {what}"] = found = int(gauges.metric(head, name, **labels))
        problems += [] if found else [f"no {what}"]

    reload(macs, models.EVERYWHERE)
    later = gauges.fleet_gauges(macs.all)
    more_counts, more_problems = soak(
        clients=everywhere,
        upsets=upsets_of_any_mac(macs, upsets),
        settle=lambda: settle(macs, models.EVERYWHERE),
        check_at_rest=lambda: check_at_rest(macs, traffic),
        gauges=later,
        seconds=seconds / 2,
    )
    watched |= {f"{name}, in the second half": gauge for name, gauge in later.items()}
    counts += more_counts
    counts["seconds of the slowest request"] = round(traffic.slowest_s)
    problems += more_problems + ([] if counts[ISOLATED] else [f"no {ISOLATED}"])
    return counts, watched, problems


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="at least. Default: 30")
    minutes = parser.parse_args().minutes
    if not is_on_the_switch():
        download(CPU_MODEL)
        os.execvp(ON_THE_SWITCH[0], [*ON_THE_SWITCH, *sys.orig_argv])
    with tempfile.TemporaryDirectory() as name:
        models.write_models(Path(name))
        with running_macs(3, name) as macs:
            counts, watched, problems = run(macs, 60 * minutes)
    print(*(f"{name}: {count:,}" for name, count in sorted(counts.items())), sep="\n")
    print(*(f"{name}: {gauge}" for name, gauge in watched.items()), sep="\n")
    print(*problems[:20], f"{len(problems)} problems", sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
