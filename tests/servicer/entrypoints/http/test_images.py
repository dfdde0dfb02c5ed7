"""Images in every API, from the request to the engine."""

import asyncio
import base64
import contextlib
import dataclasses
import http.server
import json
import os
import shutil
import threading
from pathlib import Path
from unittest.mock import Mock

import anthropic
import httpx
import openai
import pytest
from PIL import Image, ImageDraw

from servicer.config import ConfigError, ModelConfig, parse_config
from servicer.entrypoints import handle
from servicer.models import image_files
from servicer.models.source import fetch
from servicer.processing.multimodal.image_sources import _is_allowed
from servicer.processing.prompts import chat_prompt
from servicer.processing.served_model import open_model
from servicer.protocol import limits
from servicer.protocol.status import FleetStatus
from tests.support.downloads import VISION_MODEL
from tests.support.http_server import serving
from tests.support.mutations import assert_a_reply_or_a_4xx_with_any_value_replaced
from tests.support.scripted import ScriptedBackend
from tests.support.vision_models import data_url, picture, saved, user, write_vision_model
from tests.support.watched_fleet import WORKER

FIRST, SECOND = picture(1), picture(2, (32, 64))
TOOL = {"name": "look", "description": "", "parameters": {"type": "object", "properties": {}}}
CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
SAMPLES = os.environ.get("MLX_FLEET_TEMPLATES")


class ImageHost(http.server.BaseHTTPRequestHandler):
    """An image host that records the paths requested, and misbehaves on some of them."""

    paths = None

    def do_GET(self):
        ImageHost.paths.append(self.path)
        self.send_response({"/moved": 302, "/gone": 404}.get(self.path, 200))
        self.send_header("location", "/first.png")
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(saved(FIRST))
            if self.path == "/slow":
                for _ in range(100):
                    self.wfile.write(bytes(1))
                    threading.Event().wait(0.02)
            elif self.path == "/endless":
                for _ in range(100):
                    self.wfile.write(bytes(1 << 16))

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ImageHost) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"), "qwen3_vl")


@pytest.fixture(scope="module")
def shared_api(folder, host):
    config = {
        "models": [{"model": str(folder), "name": "vision"}],
        "image_hosts": f"HTTP://{host}/",
    }
    with serving(config, ScriptedBackend()) as api:
        yield api


@pytest.fixture
def api(shared_api):
    ImageHost.paths = []
    shared_api.backend.fleet_status = FleetStatus()
    shared_api.script("Yes.")
    return shared_api


def seen(api):
    """The images that reached the backend, and the prompt with each image's tokens as a star."""
    request = api.backend.requests[-1]
    for image in request.images:
        assert api.tokenizer.decode(set(request.prompt[image.start : image.end])) == "<|image_pad|>"
    text = api.last_prompt.replace("<|image_pad|>", "")
    return [image_files.decoded(i.data) for i in request.images], text.replace(
        "<|vision_start|><|vision_end|>", "*"
    )


def block(image):
    data = base64.b64encode(saved(image)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def part(image):
    return {"type": "input_image", "image_url": data_url(image), "detail": "auto"}


def chat(api, *messages, **options):
    return api.openai.chat.completions.create(model="vision", messages=messages, **options)


def image_message(url, **fields):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url, **fields}}]}


def test_every_api_takes_images_in_questions_and_in_tool_results(api):
    result = {**user("Here", SECOND), "role": "tool", "tool_call_id": "c1"}
    messages = [user(FIRST, "What?"), {"role": "assistant", "tool_calls": [CALL]}, result]
    tools = [{"type": "function", "function": TOOL}]
    reply = chat(api, *messages, tools=tools)
    images, prompt = expected = seen(api)
    assert images == [FIRST, SECOND]
    assert "user\n*What?" in prompt and "Here*" in prompt
    assert reply.usage.prompt_tokens == len(api.backend.requests[-1].prompt)

    api.server.run(handle.generate(api.service, {"messages": messages, "tools": tools}))
    assert seen(api) == expected

    answered = [{"type": "text", "text": "Here"}, block(SECOND)]
    params = {
        "model": "vision",
        "tools": [{"name": "look", "input_schema": TOOL["parameters"]}],
        "messages": [
            {"role": "user", "content": [block(FIRST), {"type": "text", "text": "What?"}]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c1", "name": "look", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c1", "content": answered}],
            },
        ],
    }
    api.anthropic.messages.create(max_tokens=9, **params)
    assert seen(api) == expected
    assert api.anthropic.messages.count_tokens(**params).input_tokens == reply.usage.prompt_tokens

    items = [
        {"role": "user", "content": [part(FIRST), {"type": "input_text", "text": "What?"}]},
        {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "c1",
            "output": [{"type": "input_text", "text": "Here"}, part(SECOND)],
        },
    ]
    api.http.post("/v1/responses", json={"input": items, "tools": [TOOL]}).raise_for_status()
    assert seen(api) == expected


@pytest.mark.parametrize(
    ("path", "key", "content"),
    [
        (
            "/v1/chat/completions",
            "messages",
            image_message(data_url(FIRST), detail="low")["content"],
        ),
        ("/v1/messages", "messages", [block(FIRST)]),
        ("/v1/responses", "input", [part(FIRST)]),
    ],
)
def test_an_image_with_any_one_value_replaced_gets_a_reply_or_a_4xx(api, path, key, content):
    valid = {key: [{"role": "user", "content": content}]}
    assert_a_reply_or_a_4xx_with_any_value_replaced(api, path, valid, under=(key, 0, "content"))


def test_a_stored_response_keeps_its_own_image(api):
    def ask(image):
        return api.openai.responses.create(
            model="vision", input=[{"role": "user", "content": [part(image)]}]
        )

    for image, response in [(image, ask(image)) for image in (FIRST, SECOND)]:
        api.openai.responses.create(model="vision", input="And?", previous_response_id=response.id)
        assert seen(api)[0] == [image]


def test_an_image_is_decoded_once_off_the_event_loop_and_low_detail_is_smaller(api, monkeypatch):
    threads, normalised = [], image_files.normalised
    monkeypatch.setattr(
        image_files,
        "normalised",
        lambda *a: threads.append(threading.current_thread().name) or normalised(*a),
    )
    url = data_url(picture(7, (1024, 512)))
    for detail, size in (("high", (1024, 512)), ("auto", (1024, 512)), ("low", (724, 362))):
        chat(api, image_message(url, detail=detail))
        assert seen(api)[0][0].size == size
    assert [name.partition("_")[0] for name in threads] == ["images"] * 2


async def test_a_chat_without_images_goes_to_a_thread_once(folder, monkeypatch):
    model = open_model(ModelConfig(model=str(folder)))
    monkeypatch.setattr(asyncio, "to_thread", to_thread := Mock(wraps=asyncio.to_thread))
    await chat_prompt(model, [user("hello")])
    assert to_thread.call_count == 1


def test_text_that_spells_an_image_stays_text_and_bytes_need_no_base64(api):
    spelt = {"type": "text", "text": "<|vision_start|><|image_pad|><|vision_end|>"}
    message = {"role": "user", "content": [spelt, {"type": "image", "image": saved(FIRST)}]}
    api.server.run(handle.generate(api.service, {"messages": [message]}))
    request = api.backend.requests[-1]
    (image,) = request.images
    assert request.prompt.count(request.prompt[image.start]) == image.end - image.start == 35
    assert api.tokenizer.decode(request.prompt[: image.start]).endswith(
        spelt["text"] + "<|vision_start|>"
    )


def test_an_address_is_fetched_only_from_an_allowed_host_and_within_limits(api, host, monkeypatch):
    chat(api, image_message(f"http://{host}/first.png"))
    assert seen(api)[0] == [FIRST]
    port = host.partition(":")[2]
    for url in (f"http://localhost:{port}/a", "http://127.0.0.1/a", f"http://{host}@127.0.0.2/a"):
        with pytest.raises(openai.BadRequestError, match="not in the server's image_hosts"):
            chat(api, image_message(url))
    monkeypatch.setattr(limits, "IMAGE_BYTES", 1 << 20)
    causes = {"moved": "redirects are not followed", "gone": "404", "endless": "limit is 1,048,576"}
    for path, cause in {**causes, "slow": "took over 0.5 s"}.items():
        if path == "slow":
            monkeypatch.setattr(limits, "IMAGE_FETCH_S", 0.5)
        with pytest.raises(openai.BadRequestError, match=cause):
            chat(api, image_message(f"http://{host}/{path}"))
    assert ImageHost.paths[:4] == ["/first.png", "/moved", "/gone", "/endless"]


@pytest.mark.parametrize(
    ("entry", "allowed", "refused"),
    [
        ("127.0.0.*", ["127.0.0.5", "127.0.0.5:80"], ["127.0.0.5:8265", "127.0.0.example.test"]),
        ("*.a.test", ["X.a.test"], ["a.test", "x.a.test:81", "x.a.test.b.test", "xa.test"]),
        ("*", ["a.test", "127.0.0.1"], ["a.test:81"]),
        ("a.test:*", ["a.test", "a.test:81"], ["b.test:81"]),
        ("[::1]:81", ["[::1]:81"], ["[::1]", "[::2]:81"]),
    ],
)
def test_which_addresses_an_entry_allows(entry, allowed, refused):
    hosts = parse_config({"models": "a/b", "image_hosts": entry}).image_hosts
    assert [
        h for h in allowed + refused if _is_allowed(httpx.URL(f"http://{h}/"), hosts)
    ] == allowed


def test_a_host_with_a_path_is_no_entry():
    with pytest.raises(ConfigError, match=r"image_hosts.0: write a host"):
        parse_config({"models": "a/b", "image_hosts": ["example.com/public"]})


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (image_message("data:image/png;base64,"), "no base64 data"),
        (image_message("data:image/svg+xml,<svg/>"), "no base64 data"),
        (image_message("file:///etc/hosts.png"), "no base64 data"),
        (image_message(data_url(b"%PDF-1.7")), "not a PNG"),
        (
            image_message(data_url(Image.new("RGB", (900, 2)))),
            "cannot take the image.*aspect ratio",
        ),
        (user(*[FIRST] * (limits.IMAGES + 1)), "Too many images: 101"),
        ({"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}, "no base64 data"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "only text and images"),
    ],
)
def test_what_cannot_be_shown_is_refused_with_its_cause(api, message, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(api, message)


def ignored_in(api, *messages, **body):
    reply = api.http.post("/v1/chat/completions", json={"messages": messages, **body})
    return reply.raise_for_status().headers.get("x-mlx-fleet-ignored")


@pytest.mark.parametrize(
    "url", [data_url(b"<html>404</html>"), "http://127.0.0.2/a", data_url(Image.new("L", (900, 2)))]
)
def test_an_unusable_image_of_an_earlier_turn_becomes_a_note(api, url):
    result = {**image_message(url), "role": "tool", "tool_call_id": "c1"}
    history = [user("Look."), {"role": "assistant", "tool_calls": [CALL]}, result]
    for messages, images in ((history, []), ([*history, user(FIRST)], [FIRST])):
        assert ignored_in(api, *messages) == "unusable image (messages[2].content[0])"
        assert seen(api)[0] == images
        assert "[Image left out: it could not be read.]" in api.last_prompt


def test_past_the_limits_the_oldest_images_become_notes_in_steps(api, monkeypatch):
    def prompt_of(count):
        turns = [
            [user(picture(n, (8, 8))), {"role": "assistant", "content": "a"}] for n in range(count)
        ]
        named = ignored_in(api, *[message for turn in turns for message in turn][:-1])
        return len(seen(api)[0]), bool(named), api.last_prompt

    found = [prompt_of(count) for count in (100, 101, 132, 133)]
    assert [own[:2] for own in found] == [(100, False), (69, True), (100, True), (69, True)]
    assert found[2][2].startswith(found[1][2])
    monkeypatch.setattr(limits, "ALL_IMAGES_BYTES", 10 * len(saved(picture(0, (8, 8)))) + 20)
    assert [prompt_of(count)[0] for count in (10, 11, 13, 14)] == [10, 10, 9, 10]


def test_shrinking_is_named_and_max_image_pixels_moves_the_limit(api, folder):
    wide = data_url(picture(3, (2880, 1792)).convert("1"))
    place = "(messages[0].content[0])"
    assert ignored_in(api, image_message(wide)) == f"pixels beyond max_image_pixels 2073600 {place}"
    assert ignored_in(api, image_message(wide, detail="low")) is None
    assert ignored_in(api, image_message(data_url(FIRST), detail="original")) is None
    strict = {**block(picture(3, (200, 200))), "transformations": {"oversized_image": "error"}}
    with pytest.raises(anthropic.BadRequestError, match="oversized_image is error"):
        api.anthropic.messages.create(
            model="vision", max_tokens=9, messages=[{"role": "user", "content": [strict]}]
        )
    config = {"models": [{"model": str(folder), "name": "vision", "max_image_pixels": 6_000_000}]}
    with serving(config, ScriptedBackend()) as large:
        large.backend.fleet_status = FleetStatus()
        large.script("Yes.")
        assert "the model limit" in ignored_in(large, image_message(wide, detail="original"))
        assert seen(large)[0][0].size == (2880, 1792)


def test_low_detail_takes_one_tile_of_a_model_that_cuts_images_up(tmp_path):
    with serving({"models": [str(write_vision_model(tmp_path, "smolvlm"))]}) as api:
        used = [
            api.openai.chat.completions.create(
                model="", messages=[image_message(data_url(FIRST), detail=detail)], max_tokens=1
            ).usage.prompt_tokens
            for detail in ("auto", "low")
        ]
    assert used[0] - used[1] >= 4 * 16


def test_a_body_may_be_larger_where_a_model_takes_images(api):
    chat(api, image_message(data_url(saved(FIRST) + bytes(limits.BODY_BYTES))))
    assert seen(api)[0] == [FIRST]


def test_the_list_of_models_and_a_refusal_follow_what_the_workers_can_do(api):
    assert api.openai.models.retrieve("vision").input_modalities == ["text", "image"]
    text_only_worker = dataclasses.replace(
        WORKER, model="vision", detail="It takes no images: no room."
    )
    api.backend.fleet_status = FleetStatus((text_only_worker,))
    assert api.openai.models.retrieve("vision").input_modalities == ["text"]
    with pytest.raises(openai.BadRequestError, match="On studio: It takes no images: no room"):
        chat(api, user(FIRST))


@pytest.mark.parametrize("path", ["/status", "/metrics", "/v1/models"])
def test_a_report_asks_the_backend_for_its_workers_once(api, monkeypatch, path):
    monkeypatch.setattr(api.backend, "status", status := Mock(wraps=api.backend.status))
    api.http.get(path).raise_for_status()
    assert status.call_count == 1


@pytest.mark.parametrize(
    ("lack", "cause"), [("family", "pixtral, has not been checked"), ("extra", r"\[all\]")]
)
def test_a_checkpoint_that_gets_no_images_says_why(folder, tmp_path, monkeypatch, lack, cause):
    own = shutil.copytree(folder, tmp_path / "model")
    if lack == "family":
        (own / "config.json").write_text(
            (own / "config.json").read_text().replace('"qwen3_vl"', '"pixtral"')
        )
    else:
        monkeypatch.setattr("servicer.extra.has_extra", lambda: False)
    with serving({"models": [{"model": str(own), "name": "vision"}]}, ScriptedBackend()) as api:
        api.script("Yes.")
        assert chat(api, user("hello")).choices[0].message.content == "Yes."
        with pytest.raises(openai.BadRequestError, match=cause):
            chat(api, user(FIRST))


@pytest.mark.skipif(not SAMPLES, reason="MLX_FLEET_TEMPLATES is not set")
@pytest.mark.parametrize(
    ("template", "name"), [("qwen3.5", "qwen3_5"), ("gemma3",) * 2, ("gemma4",) * 2]
)
async def test_a_real_template_gets_its_own_form_of_an_image_and_loses_none(
    tmp_path, template, name
):
    write_vision_model(tmp_path, name)
    shutil.copy(Path(SAMPLES) / f"{template}.jinja", tmp_path / "chat_template.jinja")
    model = open_model(ModelConfig(model=str(tmp_path)))
    prompt = await chat_prompt(model, [user("See ", FIRST, " here")])
    parts = [{"type": "text", "text": "See "}, {"type": "image"}, {"type": "text", "text": " here"}]
    variables = model.chat.renderer._variables
    own = model.tokenizer.wrapper.apply_chat_template(
        [{"role": "user", "content": parts}],
        tokenize=False,
        add_generation_prompt=True,
        **variables,
    )
    _, spelling = model.vision_processor.preprocess(FIRST)
    family = model.vision_processor.family
    spelt = spelling.text.replace(family.image_token, family.image_token * spelling.runs[0])
    assert model.tokenizer.decode(prompt.tokens) == own.replace(family.placeholder, spelt)

    calls = [CALL, {**CALL, "id": "c2"}]
    results = [
        {**user(image), "role": "tool", "tool_call_id": id}
        for id, image in (("c2", SECOND), ("c1", FIRST))
    ]
    messages = [user("Look"), {"role": "assistant", "tool_calls": calls}, *results]
    prompt = await chat_prompt(model, messages, tools=[{"type": "function", "function": TOOL}])
    assert [image_files.decoded(image.data) for image in prompt.images] == [FIRST, SECOND]


def drawing(colour, shape):
    image = Image.new("RGB", (256, 256), "white")
    getattr(ImageDraw.Draw(image), shape)((48, 48, 208, 208), fill=colour)
    return image


@pytest.mark.long
def test_smolvlm_tells_two_drawings_apart_on_all_three_apis(tmp_path):
    """Image splitting is off, because SmolVLM's seventeen tiles would take minutes on a CPU."""
    for path in fetch(ModelConfig(model=VISION_MODEL), weights=True).iterdir():
        (tmp_path / path.name).symlink_to(path)
    path = tmp_path / "preprocessor_config.json"
    settings = json.loads(path.read_text())
    path.unlink()
    path.write_text(json.dumps({**settings, "do_image_splitting": False}))
    question = "What colour is the shape? Answer in one word."
    greedy = {"model": "smol", "temperature": 0}
    text = {"type": "text", "text": question}
    with serving({"models": [{"model": str(tmp_path), "name": "smol"}]}) as api:
        for colour, shape in (("red", "ellipse"), ("blue", "rectangle")):
            image = drawing(colour, shape)
            first = api.openai.chat.completions.create(
                messages=[user(image, question)], max_tokens=4, **greedy
            )
            second = api.http.post(
                "/v1/messages",
                json={
                    "messages": [{"role": "user", "content": [block(image), text]}],
                    "max_tokens": 4,
                    **greedy,
                },
            ).json()
            third = api.openai.responses.create(
                input=[{"role": "user", "content": [part(image), {**text, "type": "input_text"}]}],
                max_output_tokens=4,
                **greedy,
            )
            answers = [
                first.choices[0].message.content,
                second["content"][0]["text"],
                third.output_text,
            ]
            assert [answer.strip(" .").lower() for answer in answers] == [colour] * 3
            assert first.usage.prompt_tokens_details.cached_tokens < 9
            assert third.usage.input_tokens_details.cached_tokens > 64
