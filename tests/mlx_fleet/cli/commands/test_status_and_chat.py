"""`mlx-fleet status` and `mlx-fleet chat`, against the real HTTP entrypoint."""

import asyncio
import dataclasses
import json
import os
import pty
import select
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from mlx_fleet.cli.commands import status as status_module
from mlx_fleet.cli.main import app
from mlx_fleet.cli.terminal.display import printable
from servicer.protocol.errors import UnavailableError
from servicer.protocol.status import FleetStatus, Health, Machine
from tests.support.http_server import serving
from tests.support.scripted import ScriptedBackend
from tests.support.text_models import text_model
from tests.support.waiting import free_port, wait_until
from tests.support.watched_fleet import KEY, SHARDS, WORKER, watched_fleet

ESCAPES = "[red]a[/nope] :smile: \x1b]0;title\x07\x9b2J"
ESCAPES_AS_TEXT = "[red]a[/nope] :smile: �]0;title��2J"


@pytest.fixture(scope="module")
def shared_fleet(tiny_model):
    with watched_fleet(tiny_model()) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared_fleet):
    shared_fleet.reset()
    return shared_fleet


def run(url, *arguments, stdin=None, key=None, columns=140):
    environment = {"MLX_FLEET_API_KEY": key, "COLUMNS": str(columns), "FORCE_COLOR": None}
    return CliRunner().invoke(
        app, [*arguments, "--url", url], stdin, environment, catch_exceptions=False
    )


def line_of(result, start):
    return " ".join(next(x for x in result.stdout.splitlines() if x.startswith(start)).split())


def test_status_shows_which_mac_has_which_layers(fleet):
    fleet.show(shards=SHARDS)
    result = run(fleet.url, "status")
    assert "2 machines" in result.stdout
    assert line_of(result, "studio") == "studio+mini 2 Macs tiny serving 3 2 47 – 25%"
    assert line_of(result, "  mini") == "mini Other Chip, 16 GiB layers 20–24"


def test_status_shows_each_machine_and_recent_requests(fleet):
    fleet.reply("hello")
    run(fleet.url, "chat", "hi")
    fleet.show(idle=[Machine("spare", "Other Chip", 8 << 30)])
    result = run(fleet.url, "status")
    assert result.exit_code == 0
    assert "● serving  2 machines" in result.stdout
    assert line_of(result, "studio") == "studio Test Chip, 64 GiB tiny serving 3 2 47 – 25%"
    assert line_of(result, "spare") == "spare Other Chip, 8 GiB idle"
    assert "chat finished node-1" in " ".join(result.stdout.split())


def test_status_shows_callers_their_models_and_what_a_serving_worker_lacks(tmp_path):
    (keys := tmp_path / "keys.txt").write_text("anns-key # ann\n")
    models = [{"model": str(text_model().facts.folder), "name": n} for n in ("tiny", "org/other")]
    with serving({"models": models, "api_keys_file": str(keys)}, ScriptedBackend()) as api:
        worker = dataclasses.replace(WORKER, detail="The disk cache cannot be written.")
        api.backend.fleet_status = FleetStatus((worker,))
        api.script("a")
        run(api.server.url, "chat", "hi", "--model", "other", key="anns-key")
        result = run(api.server.url, "status", columns=80)
    assert line_of(result, "ann").startswith("ann 1 0 ")
    assert "ann other finished" in " ".join(result.stdout.split())
    assert "studio: The disk cache cannot be written." in result.stdout


def test_long_names_leave_the_state_and_the_figures_on_a_narrow_terminal(fleet):
    fleet.show(machine=Machine("a-very-long-name" * 5, "A very long chip" * 5, 1 << 30))
    assert line_of(run(fleet.url, "status", columns=80), "a-very").endswith("serving 3 2 47 25%")


def test_status_says_why_a_fleet_is_not_serving_and_fails(fleet):
    fleet.show(state="downloading", progress=0.4)
    fleet.backend.model_health = Health(False, "no worker is ready")
    result = run(fleet.url, "status")
    assert result.exit_code == 1
    assert "downloading 40%" in result.stdout
    assert "tiny: no worker is ready" in result.stdout
    assert json.loads(run(fleet.url, "status", "--json").stdout)["serving"] is False


def test_text_from_the_fleet_cannot_control_the_terminal(fleet):
    fleet.show(state="failed", detail=ESCAPES, events=[ESCAPES], idle=[Machine(ESCAPES, "chip", 1)])
    assert run(fleet.url, "status", columns=200).stdout.count(ESCAPES_AS_TEXT) == 3
    assert run(fleet.url, "status", "--json").stdout.replace("\n", "").isprintable()
    fleet.reply(f"{ESCAPES}\u2028end")
    assert run(fleet.url, "chat", "hi").stdout == f"{ESCAPES_AS_TEXT}\u2028end\n"


@given(st.text(st.characters(max_codepoint=0xFF) | st.characters(categories=["Cs"])))
def test_printable_text_encodes_and_has_no_control_character(text):
    shown = printable(text).encode().decode()
    assert all(c in "\n\t" or " " <= c < "\x7f" or c >= "\xa0" for c in shown)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_watch_follows_changes_and_outlives_a_failure(fleet, monkeypatch, options):
    with monkeypatch.context() as fault:
        steps = [
            lambda: fleet.distrust_loopback(fault),
            lambda: (fault.undo(), fleet.show(state="draining")),
            lambda: signal.default_int_handler(signal.SIGINT, None),
        ]
        monkeypatch.setattr(status_module, "sleep", lambda seconds: steps.pop(0)())
        result = run(fleet.url, "status", "--watch", *options)
    assert result.exit_code == 0
    before, after = result.output.split("An API key is needed")
    assert "studio" in before and "draining" not in before and "draining" in after
    if options:
        assert [json.loads(line)["serving"] for line in result.stdout.splitlines()] == [True, True]


@pytest.mark.parametrize("command", [["status"], ["chat", "hi"]])
def test_the_key_comes_from_the_environment(fleet, monkeypatch, command):
    fleet.reply("hello")
    fleet.distrust_loopback(monkeypatch)
    refused = run(fleet.url, *command)
    assert refused.exit_code == 1
    assert "MLX_FLEET_API_KEY" in refused.stderr
    assert run(f"{fleet.url}/v1/", *command, key=KEY).exit_code == 0


def test_bad_input_gets_one_line_that_names_the_cause(fleet):
    for result, cause in [
        (run(f"127.0.0.1:{free_port()}", "status"), "Nothing answers at http://127.0.0.1:"),
        (run("ftp://127.0.0.1", "status"), "--url must look like"),
        (run("http://127.0.0.1:port", "status"), "--url is not an address"),
        (run(f"{fleet.url}/elsewhere", "status"), "/elsewhere/status"),
        (run(fleet.url, "status", key="clé"), "MLX_FLEET_API_KEY has a character"),
        (run(fleet.url, "chat", "hi", "--model", "huge"), "Served models: tiny."),
        (run(fleet.url, "chat", stdin=" \n"), "The message is empty."),
        (run(fleet.url, "chat", "hi", "--temperature", "1000"), "temperature"),
    ]:
        assert (result.exit_code, result.stdout) == (1, "")
        assert cause in result.stderr
        assert result.stderr.count("\n") == 1


def test_chat_reads_a_pipe_and_passes_its_options_on(fleet):
    fleet.reply("Paris")
    options = ["--system", "Be brief.", "--temperature", "0", "--max-tokens", "50"]
    assert run(fleet.url, "chat", *options, stdin="Capital?").stdout == "Paris\n"
    assert "system\nBe brief.\nuser\nCapital?" in fleet.last_prompt()
    (request,) = fleet.backend.requests
    assert (request.sampling.temperature, request.max_tokens) == (0, 50)


def test_chat_fails_when_its_reply_breaks_off(fleet):
    fleet.reply("Half", then=UnavailableError("No worker is left."))
    result = run(fleet.url, "chat", "hi")
    assert (result.exit_code, result.stdout) == (1, "Half\n")
    assert "No worker is left." in result.stderr


def test_a_conversation_in_a_terminal_remembers_stops_and_forgets(fleet):
    # A background job inherits an ignored SIGINT, so the program restores the usual handler.
    program = (
        "import signal, sys, typer; from mlx_fleet.cli.commands.chat import chat\n"
        "assert not {'ray', 'mlx'} & sys.modules.keys()\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler); typer.run(chat)"
    )
    terminal, child_end = pty.openpty()
    command = [sys.executable, "-c", program, "--url", fleet.url]
    child = subprocess.Popen(command, stdin=child_end, stdout=child_end, stderr=child_end)

    def answer(typed, until="> "):
        os.write(terminal, typed.encode())
        shown = ""
        while until not in shown:
            assert select.select([terminal], [], [], 60)[0], shown
            shown += os.read(terminal, 4096).decode(errors="replace")
        return shown

    try:
        answer("")
        fleet.reply("Paris")
        assert "Paris" in answer("one\n")
        fleet.reply("Endless", then=asyncio.Event())
        answer("two\n", until="Endless")
        assert "one\nassistant\nParis\nuser\ntwo" in fleet.last_prompt()
        child.send_signal(signal.SIGINT)
        assert "Stopped." in answer("")
        wait_until(lambda: fleet.backend.generating == 0)
        fleet.reply("Rome")
        answer("/clear\n")
        answer("three\n")
        assert fleet.last_prompt() == "user\nthree\nassistant\n"
        answer("\x04", until="\n")
        assert child.wait(60) == 0
    finally:
        child.kill()
        child.wait()
        os.close(terminal)
        os.close(child_end)
