"""The usage file, its copies on other Macs, /v1/usage and `mlx-fleet usage`."""

import asyncio
import contextlib
import json
import random
import sqlite3
from collections import Counter
from datetime import date, timedelta

import pytest
from typer.testing import CliRunner

from mlx_fleet.cli.main import app
from servicer.metrics.trace import ChoiceTrace, Trace
from servicer.metrics.usage_store import UsageRow, UsageStore
from servicer.protocol.errors import UnavailableError
from servicer.serving import usage
from servicer.serving.peers import Peers
from servicer.serving.usage import StoreUsage, UsageRecorder
from tests.support.commands import invoke
from tests.support.http_server import scripted_api
from tests.support.waiting import wait_until

HELLO = [{"role": "user", "content": "a-word-of-the-request"}]
FORMAT_1 = """
CREATE TABLE usage (
    origin TEXT NOT NULL, day TEXT NOT NULL, caller TEXT NOT NULL, model TEXT NOT NULL,
    requests INTEGER NOT NULL, prompt_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL, change INTEGER NOT NULL UNIQUE,
    PRIMARY KEY (day, caller, model, origin)
);
INSERT INTO usage VALUES ('a', '2026-12-31', 'ann', 'tiny', 1, 20, 10, 5, 1);
INSERT INTO usage VALUES ('b', '2026-12-31', 'ann', 'tiny', 2, 40, 0, 7, 2);
PRAGMA user_version = 1;
"""


def ended(caller="ann", tokens=5):
    choice = ChoiceTrace(0, 0, prompt_tokens=20, cached_tokens=10, completion_tokens=tokens)
    return Trace("id", "chat", "tiny", [choice], caller=caller)


async def output_by_caller(recorder):
    rows = await recorder.totals(date.min, date.max)
    return Counter({row.caller: row.completion_tokens for row in rows})


class Mac:
    """A recorder, and the PeerLink to it."""

    def __init__(self, name, folder, chance):
        self.name, self.path, self.chance = name, folder / f"{name}.sqlite", chance
        self.others, self.task, self.is_reachable, self.loss = [], None, True, 0.2

    def restart(self):
        if self.task:
            self.task.cancel()
        self.peers = Peers()
        self.peers.links = self.others
        self.recorder = UsageRecorder(self.path, self.peers)
        self.task = asyncio.create_task(self.recorder.run())

    async def ask(self, question):
        await asyncio.sleep(0)
        answer = self.peers.answer(question) if self.is_reachable else None
        return None if self.chance.random() < self.loss else answer


@pytest.mark.parametrize("seed", range(4))
async def test_every_mac_ends_with_the_exact_sum_whatever_is_lost_repeated_or_restarted(
    seed, tmp_path, monkeypatch
):
    monkeypatch.setattr(usage, "FLUSH_S", 0.02)
    monkeypatch.setattr(usage, "ROWS_IN_A_MESSAGE", 3)
    chance, expected = random.Random(seed), Counter()
    macs = [Mac(name, tmp_path, chance) for name in "abc"]
    for mac in macs:
        mac.others += [other for other in macs if other is not mac]
        mac.restart()
    for _ in range(80):
        mac, caller, tokens = chance.choice(macs), chance.choice("xyz"), chance.randrange(100)
        await mac.recorder.count(ended(caller, tokens))
        expected[caller] += tokens
        if chance.random() < 0.1:
            chance.choice(macs).restart()
        chance.choice(macs).is_reachable = chance.random() < 0.7

    async def all_agree():
        async with asyncio.timeout(60):
            while [await output_by_caller(mac.recorder) for mac in macs] != [expected] * 3:
                await asyncio.sleep(0.01)

    for mac in macs:
        mac.is_reachable = True
    await all_agree()
    # A Mac that has lost its file gets all back, its own rows too.
    macs[0].path = tmp_path / "empty.sqlite"
    macs[0].restart()
    await all_agree()
    for mac in macs:
        mac.task.cancel()


def test_a_file_of_format_1_opens(tmp_path):
    with contextlib.closing(sqlite3.connect(path := tmp_path / "usage.sqlite")) as database:
        database.executescript(FORMAT_1)
    store = UsageStore(path)
    store.merge([UsageRow("b", "2026-12-31", "ann", "tiny", 1, 1, 1, 1)])  # an earlier state
    assert store.totals("2026", "2027") == [
        UsageRow("", "2026-12-31", "ann", "tiny", 3, 60, 10, 12)
    ]


@pytest.mark.parametrize("fault", ["later release", "not a database"])
async def test_a_file_that_cannot_be_used_is_left_alone_and_the_counts_wait(tmp_path, fault):
    (path := tmp_path / "usage.sqlite").write_bytes(b"" if fault == "later release" else b"x" * 999)
    if fault == "later release":
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 2")
    before, recorder = path.read_bytes(), UsageRecorder(path, Peers())
    await recorder.count(ended())
    with pytest.raises(UnavailableError, match=fault):
        await output_by_caller(recorder)
    assert path.read_bytes() == before
    path.unlink()
    await recorder.count(ended())
    assert await output_by_caller(UsageRecorder(path, Peers())) == {"ann": 10}
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.fixture
def api(tmp_path):
    (keys := tmp_path / "keys.txt").write_text("anns-key  # ann\nbos-key  # [red]bo\n")
    with scripted_api(api_keys_file=str(keys)) as running:
        running.script("Hello there")
        yield running


def store(api, *rows):
    api.service.peers.answer(StoreUsage([UsageRow("other", *row) for row in rows]))


def test_usage_is_the_sum_of_the_replies_of_every_api(api):
    chat = api.openai.chat.completions.create(model="tiny", messages=HELLO, n=2).usage
    response = api.openai.responses.create(model="tiny", input=HELLO).usage
    with api.anthropic.messages.stream(model="tiny", messages=HELLO, max_tokens=9) as stream:
        message = stream.get_final_message().usage
    ollama = api.ollama.chat("tiny", HELLO)
    assert api.http.post("/v1/completions", json={"prompt": ""}).status_code == 400
    prompt = chat.prompt_tokens + response.input_tokens + message.input_tokens
    output = chat.completion_tokens + response.output_tokens + message.output_tokens
    counts = {"requests": 4, "prompt_tokens": prompt + ollama.prompt_eval_count}
    counts |= {"cached_tokens": 0, "completion_tokens": output + ollama.eval_count}
    report = api.http.get("/v1/usage").json()
    assert report["data"] == [{"day": str(date.today()), "caller": None, "model": "tiny", **counts}]
    assert report["total"] == counts


def test_a_stream_that_its_client_leaves_counts_what_was_made(api):
    api.script([5, 6, 7], asyncio.Event())
    with api.http.stream("POST", "/v1/completions", json={"prompt": [1, 2], "stream": True}):
        pass
    total = wait_until(lambda: api.http.get("/v1/usage").json()["data"])[0]
    assert (total["requests"], total["prompt_tokens"], total["completion_tokens"]) == (1, 2, 3)


def test_the_report_filters_and_a_named_key_sees_only_its_own_rows(api, monkeypatch):
    week_ago = str(date.today() - timedelta(7))
    store(
        api,
        ("2024-02-29", "ann", "gone", 1),
        ("2024-03-01", "bo", "tiny", 2),
        (week_ago, "", "tiny", 4),
    )

    def requests(query, key=""):
        return api.http.get(f"/v1/usage?{query}", headers={"x-api-key": key}).json()["total"][
            "requests"
        ]

    assert [requests(f"since={since}") for since in ("2024-02", "2024-03-01", "8d", "7d")] == [
        7,
        6,
        4,
        0,
    ]
    assert [requests(f"until={until}") for until in ("2024-02", "2024-03-31")] == [1, 2]
    assert [requests(f"since=2024-01&{q}") for q in ("caller=bo", "model=gone", "model=TINY")] == [
        2,
        1,
        6,
    ]
    assert [requests(f"since=2024-01&{q}", "anns-key") for q in ("", "caller=bo")] == [1, 0]
    for query in (
        "since=yesterday",
        "since=2024-13",
        "since=99999999999d",
        "from=7d",
        "since=2999-01",
    ):
        assert api.http.get(f"/v1/usage?{query}").status_code == 400
    monkeypatch.setattr(api.service.access, "_trusts", lambda address: False)
    assert api.http.get("/v1/usage").status_code == 401


def test_the_command_prints_a_table_or_json(api):
    url = "--url", api.server.url
    assert invoke("usage", *url).startswith("No usage from")
    store(api, *((f"2024-03-0{day}", "[red]bo\x1b", "tiny", 1, 1500, 700, 40) for day in (1, 2)))
    lines = [line.split() for line in invoke("usage", "--since", "2024-03", *url).splitlines()]
    assert lines[1:] == [
        ["Key", "Model", "Requests", "Prompt", "Cached", "Output"],
        ["[red]bo\ufffd", "tiny", "2", "3,000", "1,400", "80"],
        ["Total", "2", "3,000", "1,400", "80"],
    ]
    printed = invoke("usage", "--since", "2024-03-02", "--until", "2024-03", "--json", *url)
    assert [row["day"] for row in json.loads(printed)["data"]] == ["2024-03-02"]
    wrong = CliRunner().invoke(app, ["usage", "--since", "soon", *url])
    assert (wrong.exit_code, "a month (2026-12)" in wrong.output) == (1, True)
