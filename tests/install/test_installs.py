"""The package as a user gets it: from a wheel or a git URL, in an environment of its own."""

import contextlib
import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest
import yaml

from servicer.engine.model_runner.device import model_memory
from tests.support.commands import Command, completion_tokens, get_json, short_scratch
from tests.support.encoders import mlx_vlms_vector, write_encoder
from tests.support.ray_environment import loopback_environment
from tests.support.waiting import free_port

pytestmark = [pytest.mark.install, pytest.mark.timeout(600)]

CHECKOUT = Path(__file__).parents[2]
PACKAGES = ("mlx_fleet", "deployments", "servicer")
CLIENT = """\
import deployments
import mlx_fleet

reply = mlx_fleet.connect().generate("The", max_tokens=3, ignore_eos=True)
print("answer:", reply.usage.completion_tokens, deployments.OWNER)
"""


def run(*arguments, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def uv(*arguments):
    program = shutil.which("uv") or next(CHECKOUT.glob(".uv/**/bin/uv"), None)
    assert program, "these tests need uv: run `make test`"
    return run(program, *arguments)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the checkout as it is now, changes that are not committed included."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    )
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    environment = {name: value for name, value in os.environ.items() if name[:4] != "GIT_"}
    environment["GIT_CONFIG_GLOBAL"] = os.devnull
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run("git", *step, cwd=folder, env=environment)
    return folder


@pytest.fixture(scope="module")
def install(repository, tmp_path_factory):
    """Returns a function that installs from a source, and gives the folder of the commands.

    The two sources take turns in an environment, so that Ray's bytecode is compiled once.
    """
    root = tmp_path_factory.mktemp("installed")
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", root, repository)
    sources = {"wheel": next(root.glob("*.whl")).as_uri(), "git": f"git+{repository.as_uri()}"}

    def install(source, extra=""):
        environment = root / ("whole" if extra else "plain")
        uv("venv", "--allow-existing", "--python", sys.executable, environment)
        options = ["--python", environment / "bin/python", "--reinstall-package", "mlx-fleet"]
        uv("pip", "install", *options, f"mlx-fleet{extra} @ {sources[source]}")
        return environment / "bin"

    return install


def site_packages(commands):
    return next(commands.parent.glob("lib/python*/site-packages"))


def package_files(root):
    return {
        str(path.relative_to(root)): path.read_bytes()
        for package in PACKAGES
        for path in (root / package).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


@contextlib.contextmanager
def user_environment(commands):
    with short_scratch() as scratch:
        environment = loopback_environment(scratch)
        for name in ("PYTHONPATH", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE"):
            environment.pop(name, None)
        yield {**environment, "PATH": f"{commands}{os.pathsep}{os.defpath}"}


def test_the_wheel_and_the_git_url_install_the_same_files_with_the_config_and_the_page(
    install, repository
):
    """What works from one source therefore works from the other."""
    expected = package_files(repository)
    assert {
        "mlx_fleet/serve_config.yaml",
        "servicer/entrypoints/page/index.html",
    } <= expected.keys()
    for source in ("git", "wheel"):
        assert package_files(site_packages(install(source))) == expected


def test_up_and_the_python_client_work_beside_a_users_own_deployments_module(
    install, tiny_model, tmp_path
):
    commands = install("wheel")
    assert not (site_packages(commands) / "mlx_vlm").exists()
    (tmp_path / "deployments.py").write_text("OWNER = 'user'")
    (tmp_path / "client.py").write_text(CLIENT)
    port = free_port()
    arguments = [commands / "mlx-fleet", "up", "--model", tiny_model(), "--http-port", port]
    arguments += ["--grpc-port", free_port(), "--ray-port", free_port()]
    with (
        user_environment(commands) as environment,
        Command(arguments, environment=environment, folder=tmp_path) as server,
    ):
        server.wait_for("Ready.")
        assert str(site_packages(commands) / "mlx_fleet/serve_config.yaml") in server.output
        assert completion_tokens(f"http://127.0.0.1:{port}", 5) == 5
        output = run(commands / "python", "client.py", cwd=tmp_path, env=environment)
        assert "answer: 3 user" in output


def test_serve_run_serves_a_config_saved_on_windows_behind_a_proxy_with_all_its_memory(
    install, tiny_model, tmp_path
):
    commands = install("git")
    config = yaml.safe_load((site_packages(commands) / "mlx_fleet/serve_config.yaml").read_text())
    shutil.copytree(tiny_model(), tmp_path / "my model")
    config["applications"][0]["args"]["models"][0].update(
        model="./my model/", min_replicas="1", memory=model_memory()
    )
    config["http_options"]["port"] = port = free_port()
    config["grpc_options"]["port"] = free_port()
    (tmp_path / "serve_config.yaml").write_text(yaml.safe_dump(config), "utf-8-sig", newline="\r\n")
    url = f"http://127.0.0.1:{port}"
    # "local" keeps it from joining a cluster that someone else runs on this machine.
    arguments = [commands / "serve", "run", "serve_config.yaml", "--address", "local"]
    proxy = {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": "", "NO_PROXY": ""}
    # As when most of the memory is in use at Ray's start.
    scarce = {"RAY_OVERRIDE_RESOURCES": '{"memory": 1000000000}'}
    with (
        user_environment(commands) as environment,
        Command(arguments, environment=environment | proxy | scarce, folder=tmp_path) as server,
    ):
        server.wait_for(lambda: get_json(f"{url}/health").get("serving"))
        assert completion_tokens(url, 5) == 5


def test_make_run_asks_no_cloud_metadata_address_and_keeps_serves_commands(
    install, tiny_model, tmp_path
):
    """Ray's requests would go to the proxy on loopback, which notes them."""
    commands, asked = install("git"), []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(502)

    config = yaml.safe_load((CHECKOUT / "serve_config.yaml").read_text())
    config["applications"][0]["args"]["models"][0]["model"] = str(tiny_model())
    config["http_options"]["port"] = port = free_port()
    config["grpc_options"]["port"] = free_port()
    (tmp_path / "serve_config.yaml").write_text(yaml.safe_dump(config))
    arguments = [CHECKOUT / "scripts/serve-run", "serve_config.yaml", "--address", "local"]
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy,
        user_environment(commands) as environment,
    ):
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        Path(environment["HOME"], "ray_bootstrap_config.yaml").unlink()
        environment["http_proxy"] = f"http://127.0.0.1:{proxy.server_port}"
        environment["no_proxy"] = environment["NO_PROXY"] = "127.0.0.1,localhost"
        with Command(arguments, environment=environment, folder=tmp_path) as server:
            server.wait_for(lambda: get_json(f"http://127.0.0.1:{port}/health").get("serving"))
            (board,) = (p for p in server.survivors() if "dashboard.py" in " ".join(p.cmdline()))
            ports = [c.laddr.port for c in board.net_connections() if c.status == "LISTEN"]
            address = f"127.0.0.1:{min(ports)}"
            status = run(commands / "serve", "status", "-a", f"http://{address}", env=environment)
        proxy.shutdown()
    assert (asked, "mlx-fleet" in yaml.safe_load(status)["applications"]) == ([], True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_with_the_extra_it_embeds(install, source, tmp_path):
    commands, folder, port = install(source, "[all]"), write_encoder(tmp_path / "bert"), free_port()
    arguments = [commands / "mlx-fleet", "standalone", "--model", folder, "--http-port", port]
    arguments += ["--grpc-port", free_port()]
    url = f"http://127.0.0.1:{port}"
    with (
        user_environment(commands) as environment,
        Command(arguments, environment=environment, folder=tmp_path) as server,
    ):
        server.wait_for(lambda: get_json(f"{url}/health").get("serving"))
        reply = httpx.post(f"{url}/v1/embeddings", json={"input": "hello"}, trust_env=False)
    (entry,) = reply.raise_for_status().json()["data"]
    assert entry["embedding"] == pytest.approx(mlx_vlms_vector(folder, "hello"), abs=1e-5)
