"""The monitoring routes, and the status page in a real browser."""

import asyncio
import dataclasses
import datetime
import re

import httpx
import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from servicer.engine.model_runner.row import Row
from servicer.metrics import records
from servicer.metrics.usage_store import UsageRow
from servicer.models.image_files import decoded
from servicer.protocol.backend import EngineOutput
from servicer.protocol.errors import UnavailableError
from servicer.protocol.status import Health, Machine
from servicer.serving.usage import StoreUsage
from tests.support.browser import open_tab, running_browser
from tests.support.encoders import write_encoder
from tests.support.http_server import serving
from tests.support.scripted import ScriptedBackend
from tests.support.tiny_models import EOS
from tests.support.vision_models import data_url, picture, saved, write_vision_model
from tests.support.waiting import wait_until
from tests.support.watched_fleet import KEY, SHARDS, WORKER, watched_fleet

MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp; </script>"


@pytest.fixture(scope="module")
def shared_fleet(tiny_model):
    with watched_fleet(tiny_model()) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared_fleet):
    shared_fleet.reset()
    return shared_fleet


@pytest.fixture(scope="module")
def browser():
    with running_browser() as browser:
        yield browser


@pytest.fixture
def page(browser, fleet):
    with open_tab(browser) as tab:
        yield tab


def say(page, text):
    expect(page.locator("#send")).to_have_text("Send")
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_only_the_empty_page_is_open_to_a_caller_without_a_key(fleet, monkeypatch):
    fleet.distrust_loopback(monkeypatch)
    with httpx.Client(base_url=fleet.url, trust_env=False) as client:
        shell = client.get("/")
        assert shell.status_code == 200
        assert "studio" not in shell.text
        assert "default-src 'none'" in shell.headers["content-security-policy"]
        assert "unsafe" not in shell.headers["content-security-policy"]
        for path, status in {
            "/status": 200,
            "/metrics": 200,
            "/v1/requests/a/b/stats": 404,
        }.items():
            assert client.get(path).status_code == 401
            response = client.get(path, headers={"x-api-key": KEY})
            assert response.status_code == status
            assert KEY not in response.text


def test_the_page_shows_each_agents_command_for_its_own_address(fleet, page):
    page.goto(fleet.url)
    page.get_by_role("button", name="Connect an agent").click()
    commands = page.locator("#agents pre")
    expect(commands).to_have_count(3)
    for command in commands.all():
        expect(command).to_contain_text(fleet.url)
    expect(page.locator("#agents")).to_contain_text("Claude Code needs about 65,536")


def test_metrics_are_served_as_prometheus_text(fleet):
    response = httpx.get(f"{fleet.url}/metrics", trust_env=False)
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    families = {family.name: family for family in text_string_to_metric_families(response.text)}
    (sample,) = families["mlx_fleet_waiting_sequences"].samples
    assert (sample.labels, sample.value) == ({"model": "tiny", "node": "studio"}, 2)


def test_the_page_and_the_metrics_show_which_mac_has_which_layers(fleet, page):
    fleet.show(shards=SHARDS)
    page.goto(fleet.url)
    studio, mini = (page.locator(f'.machine[data-key="{name}"]') for name in ("studio", "mini"))
    expect(studio).to_contain_text("Layers 0–19, with mini")
    expect(mini).to_contain_text("Layers 20–24, with studio")
    expect(page.get_by_text("KV cache")).to_have_count(1)
    text = httpx.get(f"{fleet.url}/metrics", trust_env=False).text
    for name, value in {"first_layer": 20, "last_layer": 24, "peak_bytes": 4}.items():
        assert f'shard_{name}{{group="studio",model="tiny",node="mini"}} {value}.0' in text


PASTE = """async (box, url) => {
  const bytes = Uint8Array.from(atob(url.split(",")[1]), (letter) => letter.charCodeAt(0));
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([bytes], "shot.png", { type: "image/png" }));
  box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


def test_the_page_says_what_each_model_can_do_and_sends_pasted_images(page, tmp_path, tiny_model):
    folders = {
        "vectors": write_encoder(tmp_path / "a"),
        "text": tiny_model(),
        "vision": write_vision_model(tmp_path / "b", "qwen3_vl"),
    }
    models = [{"model": str(folder), "name": name} for name, folder in folders.items()]
    with serving({"models": models}, backend := ScriptedBackend()) as api:
        page.goto(api.server.url)
        abilities = [
            re.compile(text)
            for text in ("vectors: embeddings$", "text: chat(?!.*images)", "vision: chat · images")
        ]
        expect(page.locator("#formats li")).to_have_text(abilities)
        expect(page.locator("#model option")).to_have_text(["text", "vision"])
        for count in (1, 2):
            page.get_by_label("Message").evaluate(PASTE, data_url(picture(count)))
            expect(page.locator("#pasted img")).to_have_count(count)
        page.locator("#pasted button").first.click()
        say(page, "What is this?")
        expect(page.locator(".footnote")).to_contain_text("Not sent: The image at")
        expect(page.locator("#images")).to_contain_text("For images, choose vision.")
        page.locator("#model").select_option("vision")
        page.locator("#pasted button").click()
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Add an image").click()
        chooser.value.set_files({"name": "a", "mimeType": "image/png", "buffer": saved(picture(2))})
        expect(page.locator("#pasted img")).to_have_count(1)
        page.reload()
        expect(page.locator("#model")).to_have_value("vision")
        backend.script = [[300], [EOS]]
        page.locator("#send").click()
        expect(page.locator(".user img")).to_have_count(1)
        expect(page.locator(".footnote").last).to_contain_text("2 tokens")
        (image,) = backend.requests[-1].images
        assert decoded(image.data) == picture(2)
        expect(page.locator("#pasted img")).to_have_count(0)


def test_a_chat_shows_markup_as_text_and_remembers_its_turns(fleet, page):
    fleet.reply(MARKUP)
    page.goto(fleet.url)
    say(page, "<i>first</i>")
    expect(page.locator(".answer")).to_have_text(MARKUP)
    expect(page.locator(".user")).to_have_text("<i>first</i>")
    expect(page.locator("#conversation").locator("img, b, i")).to_have_count(0)
    expect(page.locator("#requests tbody").first).to_contain_text("finished")

    fleet.reply("Half a rep", then=UnavailableError("No worker is left."))
    say(page, "second")
    expect(page.locator(".footnote").last).to_have_text("Cut off: No worker is left.")
    assert f"<i>first</i>\nassistant\n{MARKUP}\nuser\nsecond" in fleet.last_prompt()

    fleet.reply("Endless", then=asyncio.Event())
    page.get_by_role("button", name="Clear").click()
    say(page, "third")
    expect(page.locator(".answer")).to_have_text("Endless")
    assert "first" not in fleet.last_prompt()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".footnote")).to_have_text("Stopped")
    wait_until(lambda: fleet.backend.generating == 0)


def test_the_page_follows_a_worker_through_its_states_and_fits_a_phone(fleet, page):
    fleet.show(state="downloading", progress=0.4)
    fleet.backend.model_health = Health(False, "no worker is ready")
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(fleet.url)
    machine = page.locator(".machine").first
    expect(machine.locator(".state")).to_have_text("downloading")
    expect(machine).to_contain_text("Download40%")
    expect(machine).to_contain_text("Test Chip · 64 GiB")
    expect(page.locator("#health")).to_have_text("not serving")
    expect(page.locator("#notice")).to_have_text("tiny: no worker is ready")

    long = MARKUP + "x" * 200
    fleet.backend.model_health = Health(True)
    fleet.show(state="suspect", detail=long, events=[long], idle=[Machine(long, long, 1)])
    expect(machine.locator(".state")).to_have_text("suspect")
    expect(machine.locator("dd")).to_have_text(["3", "2", "47", "–"])
    expect(machine).to_contain_text("1 GiB of 4 GiB")
    expect(page.locator("#health")).to_have_text("serving")
    expect(page.locator("#trouble")).to_have_text("studio in trouble")
    expect(page.locator("#events time")).to_contain_text(re.compile("Jan|Dec"))
    for selector in (".detail", "#events span", ".machine:last-child h2"):
        expect(page.locator(selector)).to_have_text(long)
    assert page.locator("html").evaluate("root => root.scrollWidth") == 360

    fleet.show(model="org/" + "A-Very-Long-Name-" * 4 + "Instruct-4bit")
    end = machine.locator(".model > :last-child")
    expect(end).to_have_text("truct-4bit")
    machine.scroll_into_view_if_needed()
    expect(end).to_be_in_viewport(ratio=1)

    page.evaluate("Object.defineProperty(document, 'hidden', { value: true })")
    page.context.set_offline(True)
    expect(page).to_have_title("mlx-fleet: unreachable")
    expect(page.locator("#health")).to_have_text("unreachable")
    page.context.set_offline(False)
    expect(page.locator("#health")).to_have_text("serving")


def test_the_page_asks_for_a_key_and_uses_it(fleet, page, monkeypatch):
    fleet.distrust_loopback(monkeypatch)
    fleet.reply("Welcome")
    page.goto(fleet.url)
    expect(page.locator("#sign-in")).to_be_visible()
    expect(page.locator("#sign-in-reason")).to_be_hidden()
    page.get_by_label("API key").fill("a-wrong-key")
    page.keyboard.press("Enter")
    expect(page.locator("#sign-in")).to_contain_text("The API key is not valid.")
    expect(page.locator(".machine")).to_have_count(0)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator(".machine h2")).to_have_text("studio")
    say(page, "hello")
    expect(page.locator(".answer")).to_have_text("Welcome")
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("#sign-in")).to_be_visible()
    page.reload()
    expect(page.locator("#health")).to_have_text("signed out")


@pytest.mark.parametrize("how", ["signs out", "is revoked"])
def test_the_next_key_in_a_tab_finds_no_chat_and_no_draft(fleet, page, monkeypatch, how):
    def sign_in():
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        expect(page.locator("#message")).to_be_visible()

    fleet.distrust_loopback(monkeypatch)
    fleet.reply("Noted")
    page.goto(fleet.url)
    sign_in()
    say(page, "my secret")
    expect(page.locator(".answer")).to_have_text("Noted")
    page.locator("#message").fill("my draft")
    if how == "signs out":
        page.get_by_role("button", name="Sign out").click()
    else:
        page.evaluate("sessionStorage.setItem('mlx-fleet-key', 'revoked')")
    sign_in()
    assert page.locator("#message").input_value() == ""
    assert page.locator(".message").count() == 0
    say(page, "hello")
    expect(page.locator(".answer")).to_have_text("Noted")
    assert "hello" in fleet.last_prompt()
    assert "secret" not in fleet.last_prompt()


def test_on_a_phone_a_request_that_the_real_engine_fails_is_found_with_its_cause(
    page, tiny_model, monkeypatch
):
    def ask():
        return api.http.post("/v1/completions", json={"prompt": "swordfish", "max_tokens": 1})

    with serving({"models": [str(tiny_model())]}) as api:
        with monkeypatch.context() as faulty:
            faulty.setattr(Row, "next_draw", lambda row, unread: {}["swordfish"])
            assert ask().status_code == 500
        assert all(ask().is_success for _ in range(21))
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(api.server.url)
        expect(page.locator("#requests tbody")).to_have_count(20)
        expect(page.locator("#requests .cause")).to_have_count(0)
        page.get_by_label("Requests to show").select_option("failed")
        cause = page.locator("#requests .cause")
        expect(cause).to_contain_text("The model failed on this request with KeyError")
        cause.click()
        expect(page.locator("#record")).to_contain_text("errorInternalError")
        assert "swordfish" not in page.content()
        assert page.locator("html").evaluate("root => root.scrollWidth") == 360
        page.keyboard.press("Escape")

        page.get_by_label("Requests to show").select_option("slow")
        expect(page.locator("#no-requests")).to_have_text("No request was slow.")
        monkeypatch.setattr(records, "SLOW_FIRST_TOKEN_S", 0)
        ask()
        expect(page.locator("#requests tbody")).to_have_count(1)


def test_a_selection_survives_new_requests_and_events(fleet, page):
    def ask(name):
        headers, body = {"x-request-id": name}, {"prompt": "a"}
        httpx.post(f"{fleet.url}/v1/completions", json=body, headers=headers, trust_env=False)
        expect(page.locator("code.id").first).to_have_text(name)

    fleet.reply("a")
    page.goto(fleet.url)
    ask("chosen")
    page.locator("code.id").first.select_text()
    ask("newer")
    assert page.evaluate("getSelection().toString()") == "chosen"
    page.locator(".machine h2").select_text()
    fleet.show(load=dataclasses.replace(WORKER.load, running=9))
    expect(page.locator(".machine dd").first).to_have_text("9")
    assert page.evaluate("getSelection().toString()") == "studio"


def test_a_chat_renders_markdown_and_loads_and_runs_nothing(fleet, page):
    fleet.reply(
        "# Title\n**bold** *soft* snake_case_name `<b>` 2 * 3 * 4\n\n1. one\n   - inner\n2. two\n\n"
        "| a | b |\n|---|---|\n| 1 | 2 |\n\n[bad](javascript:alert(1)) ![pic](http://a.invalid/x)\n"
        "```html\n<script>\n  **raw**"
    )
    page.goto(fleet.url)
    say(page, "hello")
    answer = page.locator(".answer")
    expect(answer.locator("pre")).to_have_text("<script>\n  **raw**")
    for tag, texts in {
        "h3": ["Title"],
        "strong": ["bold"],
        "em": ["soft"],
        "code": ["<b>"],
        "ol ul li": ["inner"],
        "td": ["1", "2"],
        "a": ["pic"],
        "img, script, b": [],
    }.items():
        assert answer.locator(tag).all_text_contents() == texts
    expect(answer.locator("ol > li")).to_have_count(2)


def test_a_chat_loses_no_text_and_marks_an_answer_that_was_cut_off(fleet, page):
    box, send = page.get_by_label("Message"), page.locator("#send")
    fleet.backend.script = [EngineOutput(), asyncio.Event()]
    page.goto(fleet.url)
    box.fill("one line")
    height = box.bounding_box()["height"]
    box.fill("kept\nquestion\nof\nlines")
    assert box.bounding_box()["height"] > 2 * height
    send.dblclick()
    wait_until(lambda: fleet.backend.generating == 1)
    expect(send).to_have_text("Stop")
    send.click()
    expect(page.locator(".footnote")).to_have_text("Stopped")

    fleet.backend.script = [UnavailableError("No worker is left.")]
    say(page, "unsent")
    expect(page.locator(".footnote").last).to_have_text("Not sent: No worker is left.")
    expect(box).to_have_value("unsent")

    fleet.reply("Half", then=EngineOutput(finish="length"))
    page.keyboard.press("Enter")
    expect(page.locator(".footnote").last).to_contain_text("Cut off at the length limit")
    assert "kept\nquestion" in fleet.last_prompt()
    assert fleet.last_prompt().count("unsent") == 1


def test_the_header_blames_the_mac_of_a_split_model_that_has_failed(fleet, page):
    fleet.show(state="failed", shards=(SHARDS[0], dataclasses.replace(SHARDS[1], has_failed=True)))
    page.goto(fleet.url)
    expect(page.locator("#trouble")).to_have_text("mini in trouble")
    expect(page.locator(".troubled h2")).to_have_text("mini")


def test_a_reload_keeps_the_chat_a_running_answer_and_the_draft(fleet, page):
    fleet.reply("**Half**", then=asyncio.Event())
    page.goto(fleet.url)
    say(page, "first")
    expect(page.locator(".answer strong")).to_have_text("Half")
    page.get_by_label("Message").fill("a draft")
    page.reload()
    expect(page.locator(".message")).to_have_text(["first", "HalfStopped"])
    expect(page.get_by_label("Message")).to_have_value("a draft")
    fleet.reply("Done")
    page.locator("#send").click()
    expect(page.locator(".answer").last).to_have_text("Done")
    assert "first\nassistant\n**Half**\nuser\na draft" in fleet.last_prompt()


def test_a_server_without_keys_says_so_and_asks_for_none(fleet, page, monkeypatch):
    fleet.distrust_loopback(monkeypatch)
    monkeypatch.setattr(fleet.service.access.keys, "names", dict)
    page.goto(fleet.url)
    expect(page.locator("#notice")).to_contain_text("the server has no API keys")
    expect(page.locator("#sign-in")).to_be_hidden()


def test_the_chat_follows_an_answer_while_the_draft_grows(fleet, page):
    lines = fleet.tokenizer.encode("a line\n\n" * 40).ids
    fleet.backend.script = [lines, go_on := asyncio.Event(), lines, [EOS]]
    page.goto(fleet.url)
    say(page, "hello")
    expect(page.locator(".answer p")).to_have_count(40)
    page.get_by_label("Message").fill("a\n" * 8)
    fleet.loop.call_soon_threadsafe(go_on.set)
    expect(page.locator(".footnote")).to_contain_text("tokens")
    hidden = "view => view.scrollHeight - view.scrollTop - view.clientHeight"
    assert page.locator("#conversation").evaluate(hidden) < 2


def test_a_paths_backslashes_stay_and_an_escapes_go(fleet, page):
    paths = r"C:\Users\_tmp\*.txt D:\_a\[1] \\nas\share\~x (src\lib\__init__.py)"
    fleet.reply(rf"{paths} **E:\a\_b** 2\*3 \_a\_")
    page.goto(fleet.url)
    say(page, "hello")
    expect(page.locator(".answer")).to_have_text(rf"{paths} E:\a\_b 2*3 _a_")


def test_a_phone_starts_with_the_chat_and_shows_a_requests_speed(fleet, page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(fleet.url)
    expect(page.get_by_label("Message")).to_be_in_viewport(ratio=1)
    speed = page.locator("#requests th", has_text="Tok/s")
    expect(speed).to_be_visible()
    assert speed.bounding_box()["x"] + speed.bounding_box()["width"] <= 360


def test_the_page_draws_the_usage_of_each_day_and_key(fleet, page):
    days = [str(datetime.date.today() - datetime.timedelta(ago)) for ago in (10, 20)]
    rows = [UsageRow("other", day, MARKUP, "tiny", 2, 3_000_000, 500, 1_000_000) for day in days]
    rows.append(UsageRow("other", days[0], "bo", "tiny", 1, 2_000_000, 0, 0))
    fleet.service.peers.answer(StoreUsage(rows))
    page.goto(fleet.url)
    cells = page.locator("#usage tbody tr").first.locator("td")
    expect(cells).to_have_text([MARKUP, "tiny", "4", "6,000,000", "1,000", "2,000,000"])
    large, small = (page.locator(f"#usage rect.{tone}").last for tone in ("busy", "second"))
    expect(small).to_have_text(f"{days[0]}, bo: 2,000,000 tokens")
    assert large.bounding_box()["height"] == pytest.approx(
        2 * small.bounding_box()["height"], abs=1
    )
    page.get_by_label("Period").select_option("Last 7 days")
    expect(page.locator("#usage")).not_to_contain_text("bo:")


def test_a_request_that_missed_the_cache_says_why(fleet, page):
    fleet.reply("Hi")
    for _ in range(2):
        httpx.post(f"{fleet.url}/v1/completions", json={"prompt": [9] * 301}, trust_env=False)
    page.goto(fleet.url)
    expect(page.locator("#requests tbody").first).to_contain_text(
        "300 tokens missed the cache. The prefix was"
    )
