"""The real SMG gateway in front of the ingress. Its home is empty, so it has no model files."""

import contextlib
import os
import subprocess

import openai
import pytest

from tests.support import model_cases
from tests.support.waiting import free_port, wait_until


@pytest.fixture(scope="module")
def gateway(cluster, tmp_path_factory):
    wait_until(lambda: cluster.serving("qwen3"), 200)
    home, port = tmp_path_factory.mktemp("smg"), free_port()
    command = f"""smg launch --worker-urls grpc://{cluster.grpc_address}
        --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}
        --tool-call-parser qwen --reasoning-parser qwen3 --log-level warn"""
    # It tries the Hub for a tokenizer before it asks the worker.
    no_hub = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HOME": str(home)}
    environment = {**os.environ, **no_hub, "HOME": str(home)}
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def answers():
        assert process.poll() is None
        with contextlib.suppress(openai.APIError):
            return client.completions.create(model="qwen3", prompt="Hello", max_tokens=1)

    with subprocess.Popen(command.split(), env=environment, cwd=home) as process:
        try:
            wait_until(answers, 120)
            yield client
        finally:
            process.kill()


@pytest.mark.parametrize("case", model_cases.CASES, ids=lambda case: case.__name__)
def test_a_qwen3_behaves_through_the_gateway(fleet, gateway, case):
    case(gateway, "qwen3")


@pytest.mark.parametrize("case", model_cases.CASES, ids=lambda case: case.__name__)
def test_a_qwen3_behaves_through_the_ingress(fleet, case):
    case(openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="none"), "qwen3")


@pytest.mark.parametrize(("max_tokens", "reason"), [(4, "length"), (500, "stop")])
def test_completions_are_the_same_streamed_or_not(fleet, gateway, max_tokens, reason):
    prompt = f"<|im_start|>user\n{model_cases.CAPITAL_QUESTION}<|im_end|>\n<|im_start|>assistant\n"
    ask = {"model": "qwen3", "prompt": prompt, "temperature": 0, "max_tokens": max_tokens}
    (whole,) = gateway.completions.create(**ask).choices
    pieces = [c for chunk in gateway.completions.create(**ask, stream=True) for c in chunk.choices]
    assert whole.text == "".join(piece.text for piece in pieces) != ""
    assert whole.finish_reason == pieces[-1].finish_reason == reason
    assert "<|im_end|>" not in whole.text


def test_a_client_that_leaves_the_gateway_stops_the_generation(fleet, gateway):
    aborted = fleet.status()["requests_by_outcome"]["aborted"]
    endless = {"max_tokens": 16_000, "extra_body": {"ignore_eos": True}}
    with gateway.completions.create(model="qwen3", prompt="Hi", stream=True, **endless) as stream:
        next(stream)
    wait_until(lambda: fleet.status()["requests_by_outcome"]["aborted"] == aborted + 1, 15)
    wait_until(lambda: fleet.is_idle("qwen3"), 15)
