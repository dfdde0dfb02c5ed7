import asyncio
import dataclasses
import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from servicer.entrypoints.admin.prometheus import render_metrics
from servicer.metrics.trace import ChoiceTrace, Trace
from servicer.protocol.backend import EngineOutput, SequenceStart
from servicer.protocol.errors import ContextLengthError, InternalError
from servicer.protocol.status import EngineLoad, FleetStatus, Machine, WorkerStatus
from tests.support.scripted import ScriptedBackend
from tests.support.tiny_models import EOS

DOCS = Path(__file__).parents[3] / "docs"


class Scrape:
    def __init__(self, service):
        self.families = list(text_string_to_metric_families(render_metrics(service).decode()))
        self.samples = [sample for family in self.families for sample in family.samples]
        series = [(sample.name, *sorted(sample.labels.items())) for sample in self.samples]
        assert len(series) == len(set(series)), "Prometheus refuses a series that repeats"

    def __call__(self, name, **labels):
        values = [
            sample.value
            for sample in self.samples
            if sample.name == f"mlx_fleet_{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"no series {name} {labels}"
        return sum(values)


async def test_the_metrics_agree_with_a_known_workload(make_service, start, complete):
    backend = ScriptedBackend([[5], [6, 7, EOS]])
    service = await make_service(backend)
    await complete(service, prompt=10)
    await complete(service, prompt=20, n=3)
    with pytest.raises(ContextLengthError):
        await complete(service, prompt=20_000)
    backend.script = [
        EngineOutput(
            (5, 6),
            admission=SequenceStart("node-2", cached_tokens=30, queued_s=2.0),
            drafted=4,
            accepted=1,
        ),
        EngineOutput((EOS,), admission=SequenceStart("node-1", 0, 0.0), failovers=1, finish="stop"),
    ]
    await complete(service, prompt=40)
    backend.script = [[5], InternalError("lost")]
    with pytest.raises(InternalError):
        await complete(service, prompt=1)
    backend.script = [[5], asyncio.Event()]
    with service.open("chat") as request:
        await start(service, request, prompt=2)
        await anext(request)

    scrape = Scrape(service)
    for outcome, count in {"finished": 3, "refused": 1, "failed": 1, "aborted": 1}.items():
        assert scrape("requests_total", model="tiny", outcome=outcome) == count
    assert scrape("generated_tokens_total", node="node-1") == 4 + 12 + 1 + 1 + 1
    assert scrape("generated_tokens_total", node="node-2") == 2
    assert scrape("prompt_tokens_total", node="node-1") == 10 + 20 + 1 + 2
    assert scrape("prompt_tokens_total", node="node-2") == 40
    assert scrape("cached_tokens_total") == 30
    assert (scrape("spec_drafted_tokens_total"), scrape("spec_accepted_tokens_total")) == (4, 1)
    assert scrape("spec_decoding_acceptance_rate") == 0.25
    assert scrape("failovers_total") == scrape("failovers_total", node="node-2") == 1
    assert scrape("time_to_first_token_seconds_count") == 5
    assert scrape("time_between_tokens_seconds_count") == 3 + 9 + 1
    assert scrape("request_duration_seconds_count") == 3
    assert (scrape("queue_time_seconds_count"), scrape("queue_time_seconds_sum")) == (7, 2.0)
    assert scrape("open_requests") == scrape("queue_depth") == 0


async def test_times_land_in_the_right_buckets(make_service):
    service = await make_service(ScriptedBackend())
    choice = ChoiceTrace(0, 0, 10, nodes=["node-1"])
    trace = Trace("id", "chat", "tiny", [choice], received_at=100.0)
    service.monitor.generating(trace, choice, 1, 100.5)
    choice.first_token_at = choice.last_token_at = 100.5
    service.monitor.generating(trace, choice, 10, 100.75)

    scrape = Scrape(service)
    assert scrape("time_to_first_token_seconds_bucket", le="0.25") == 0
    assert scrape("time_to_first_token_seconds_bucket", le="0.5") == 1
    assert scrape("time_between_tokens_seconds_bucket", le="0.02") == 0
    assert scrape("time_between_tokens_seconds_bucket", le="0.03") == 10
    assert scrape("time_between_tokens_seconds_sum") == pytest.approx(0.25)


async def test_sequences_that_no_worker_has_begun_are_the_queue(make_service, start):
    service = await make_service(ScriptedBackend([asyncio.Event()]))
    with service.open("chat") as request:
        await start(service, request, n=3)
        scrape = Scrape(service)
    assert (scrape("open_requests", model="tiny"), scrape("queue_depth", model="tiny")) == (1, 3)


async def test_workers_that_share_a_node_share_its_series(make_service):
    name = 'Ann\'s "Mac"\n\\'
    load = EngineLoad(running=2, waiting=3, kv_bytes=10, kv_budget_bytes=40, decode_tokens_per_s=50)
    old = WorkerStatus("old", "tiny", Machine(name, "chip", 1), "draining", load=load)
    backend = ScriptedBackend()
    backend.fleet_status = FleetStatus((old, dataclasses.replace(old, state="serving")))
    scrape = Scrape(await make_service(backend))
    for state, count in {"draining": 1, "serving": 1, "suspect": 0}.items():
        assert scrape("workers", node=name, state=state) == count
    assert (scrape("kv_bytes"), scrape("kv_budget_bytes")) == (20, 80)
    assert (scrape("running_sequences"), scrape("waiting_sequences")) == (4, 6)
    assert scrape("decode_tokens_per_second") == 50
    assert scrape("requests_total", node=name) == 0


async def test_every_metric_and_label_in_the_dashboard_exists_on_an_unused_fleet(make_service):
    labels = {}
    for sample in Scrape(await make_service(ScriptedBackend())).samples:
        labels.setdefault(sample.name, set()).update(sample.labels)
    dashboard = json.loads((DOCS / "grafana-dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [v["query"] for v in dashboard["templating"]["list"] if v["type"] == "query"]
    for query in queries:
        names = re.findall(r"mlx_fleet_\w+", query)
        used = re.findall(r'(\w+)=~?"', query)
        used += [name for by in re.findall(r"by \((.*?)\)", query) for name in by.split(", ")]
        assert names, query
        for name in names:
            assert set(used) <= labels[name], query


async def test_the_manual_lists_exactly_the_metrics_that_exist(make_service):
    families = Scrape(await make_service(ScriptedBackend())).families
    names = {f.name + ("_total" if f.type == "counter" else "") for f in families}
    manual = (DOCS / "monitoring.md").read_text()
    assert set(re.findall(r"`(mlx_fleet_[a-z_]+)`", manual)) == names


@pytest.mark.parametrize(
    ("field", "metric"),
    [("tokens_from_disk", "restored_tokens_total"), ("preemptions", "preemptions_total")],
)
async def test_a_workers_counts_never_fall_when_it_leaves_or_restarts(make_service, field, metric):
    service = await make_service(backend := ScriptedBackend())

    def scrape(*workers):
        machine = Machine("mac", "", 0)
        own = (
            WorkerStatus(id, "tiny", machine, "serving", load=EngineLoad(**{field: count}))
            for id, count in workers
        )
        backend.fleet_status = FleetStatus(tuple(own))
        return Scrape(service)(metric)

    totals = [scrape(("a", 100)), scrape(("a", 150), ("b", 5)), scrape(), scrape(("c", 7))]
    assert totals == [100, 155, 155, 162]
