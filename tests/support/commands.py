"""Runs a command that serves, as a user would, and watches what it prints."""

import contextlib
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import httpx
import psutil
from typer.testing import CliRunner

from mlx_fleet.cli.main import app
from tests.support.waiting import wait_until

PATIENCE_S = 150


class Command:
    def __init__(self, arguments, *, environment, folder, stdin=""):
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._seen = set()
        self.process = subprocess.Popen(
            [str(argument) for argument in arguments],
            env=environment,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=self._file,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.process.stdin.write(stdin)
        self.process.stdin.close()

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        print(self.process.args, self.output, sep="\n")
        for process in self.survivors():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self._file.close()

    @property
    def output(self):
        # pread leaves alone the file position, which the command shares.
        return os.pread(self._file.fileno(), 1 << 24, 0).decode(errors="replace")

    def wait_for(self, condition):
        """Wait for a text in the output, or for a function's true value, while the command runs."""

        def check():
            running = self.process.poll() is None
            value = condition in self.output if isinstance(condition, str) else condition()
            assert value or running, f"the command ended:\n{self.output}"
            return value

        return wait_until(check, PATIENCE_S)

    def stop(self, number=signal.SIGTERM):
        self.survivors()
        self.process.send_signal(number)
        return self.process.wait(PATIENCE_S)

    def survivors(self):
        """The live processes among the command and all that it has been seen to start."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(self.process.pid)
                self._seen.update([root, *root.children(recursive=True)])
        return [process for process in self._seen if _is_alive(process)]


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@contextlib.contextmanager
def short_scratch():
    """A folder whose path leaves room for Ray's sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="mf", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def invoke(*arguments):
    """Run a command of mlx-fleet in this process, and return what it printed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def get_json(url):
    """The JSON at `url`, or an empty mapping while nothing answers with any."""
    try:
        return httpx.get(url, timeout=30, trust_env=False).json()
    except (httpx.HTTPError, ValueError):
        return {}


def completion_tokens(url, count):
    """Ask for `count` tokens, and return how many came."""
    body = {"prompt": "The", "max_tokens": count, "ignore_eos": True}
    body["model"] = get_json(f"{url}/v1/models")["data"][0]["id"]
    reply = httpx.post(f"{url}/v1/completions", json=body, timeout=PATIENCE_S, trust_env=False)
    assert reply.status_code == 200, reply.text
    return reply.json()["usage"]["completion_tokens"]
