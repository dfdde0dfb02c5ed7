"""Runs the examples of the README and the manual, with this cluster's ports and model."""

import subprocess

import pytest

from tests.support.manual import examples
from tests.support.waiting import wait_until


def here(example, fleet):
    wait_until(lambda: fleet.serving("qwen3"), 200)
    example = example.replace("127.0.0.1:8000", f"127.0.0.1:{fleet.http_port}")
    return example.replace("127.0.0.1:9000", fleet.grpc_address).replace("my-model", "qwen3")


def test_the_readmes_curl_and_python_get_the_answer(fleet, capsys):
    (curl,) = examples("README.md", "sh", start="curl")
    assert "Paris" in subprocess.check_output(["sh", "-c", here(curl, fleet)], text=True)
    (program,) = examples("README.md", "python")
    exec(here(program, fleet), {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize("page", ["docs/clients.md", "docs/python.md", "docs/grpc.md"])
def test_the_manuals_python_runs(fleet, capsys, page):
    for program in examples(page, "python"):
        exec(here(program, fleet), {})
        assert capsys.readouterr().out
