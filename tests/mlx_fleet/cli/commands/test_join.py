import errno
import io
import socket
from types import SimpleNamespace

import psutil
import pytest

from mlx_fleet.cli.commands import join
from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import macos, network
from mlx_fleet.cli.node.driver import prepare_driver
from mlx_fleet.cli.node.launch import Launch
from mlx_fleet.cli.node.network import HostPort, parse_endpoint
from tests.support.stand_ins import StandInHead
from tests.support.waiting import free_port


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("studio.local", HostPort("studio.local", 6379)),
        (" 10.0.0.2:7000/ ", HostPort("10.0.0.2", 7000)),
        ("[::1]:7000", HostPort("::1", 7000)),
    ],
)
def test_the_heads_port_is_optional(text, meant):
    assert parse_endpoint(text, 6379) == meant


@pytest.mark.parametrize("text", ["", "a:b", "a:0", "a:70000", "a..b", "a/b", "http://a:8000"])
def test_what_is_not_an_address_is_refused(text):
    with pytest.raises(CommandError, match="HOST:PORT"):
        parse_endpoint(text, 6379)


def test_join_fails_at_once_when_nothing_listens(mlx_fleet):
    outcome = mlx_fleet("join", f"127.0.0.1:{free_port()}")
    assert outcome.code == 1
    assert "Nothing listens on that port" in outcome.output


@pytest.mark.parametrize(
    ("typed", "cause"),
    [("", "token is needed"), ("wrong\n", "refuses the token"), ("“quoted”", "not a token")],
)
def test_a_missing_or_wrong_token_is_refused_and_not_stored(mlx_fleet, home, head, typed, cause):
    outcome = mlx_fleet("join", head.address, stdin=typed)
    assert outcome.code == 1
    assert cause in outcome.output
    assert not (home / ".ray").exists()
    assert head.offered == []


def test_a_head_without_tls_is_refused_and_never_sent_the_token(mlx_fleet, home, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", StandInHead.token)
    with StandInHead().listening(encrypted=False) as head:
        assert "does not encrypt its traffic" in mlx_fleet("join", head.address).output
        # Nor does the Python client fall back on clear text, for that or this Mac's own cluster.
        with pytest.raises(CommandError, match="does not encrypt"):
            prepare_driver(head.address)
        macos.log_folder().mkdir(parents=True)
        with Launch(command="join", head=head.address).noted():
            for address in ("auto", f"localhost:{head.port}"):
                with pytest.raises(CommandError, match="does not encrypt"):
                    prepare_driver(address)
    assert set(head.offered) == {None}


@pytest.mark.parametrize("source", ["pipe", "prompt", "environment"])
def test_an_accepted_token_replaces_an_old_one_privately(home, head, source, monkeypatch):
    path = home / ".ray/auth_token"
    path.parent.mkdir()
    path.write_text("from-an-earlier-cluster")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{head.token}\r\n" if source == "pipe" else ""))
    if source == "prompt":
        monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True))
        monkeypatch.setattr("getpass.getpass", lambda prompt: f" {head.token} ")
    if source == "environment":
        monkeypatch.setenv("RAY_AUTH_TOKEN", head.token)
    assert (
        join.authenticate_with_head(HostPort("127.0.0.1", head.port))
        == head.token
        == path.read_text()
    )
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("field", "version", "cause"),
    [
        ("ray_version", "2.1.0", "Ray is 2.1.0 on the head"),
        ("python_version", "3.99.1", "Python is 3.99 on the head"),
        ("fleet_version", "9.9", "mlx-fleet is 9.9 on the head"),
    ],
)
def test_other_versions_are_refused_before_ray_starts(mlx_fleet, head, field, version, cause):
    setattr(head, field, version)
    outcome = mlx_fleet("join", head.address, stdin=head.token)
    assert outcome.code == 1
    assert cause in outcome.output


def test_another_python_patch_and_a_head_without_a_version_label_are_fine(home, head, monkeypatch):
    head.python_version = head.python_version.rpartition(".")[0] + ".99"
    head.fleet_version = ""
    monkeypatch.setenv("RAY_AUTH_TOKEN", head.token)
    assert join.authenticate_with_head(HostPort("127.0.0.1", head.port)) == head.token


def test_a_node_learns_its_address_from_the_head_alone(head, monkeypatch):
    called, connect = [], socket.socket.connect

    def noting(self, address):
        called.append(address)
        connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", noting)
    route = network.find_route(HostPort("localhost", head.port))
    assert (route.local_address, route.peer) == ("127.0.0.1", HostPort("127.0.0.1", head.port))
    assert called == [("127.0.0.1", head.port)]


def test_a_blocked_local_network_is_named_on_a_mac(mlx_fleet, mac, monkeypatch):
    def blocked(self, address):
        raise OSError(errno.EHOSTUNREACH, "No route to host")

    monkeypatch.setattr(socket.socket, "connect", blocked)
    assert "Privacy & Security > Local Network" in mlx_fleet("join", "127.0.0.1").output


def test_the_head_prefers_its_lan_address_and_never_a_public_one(monkeypatch):
    addresses = {
        "lo0": "127.0.0.1",
        "bridge0": "169.254.3.4",
        "utun4": "100.70.1.2",
        "en1": "192.168.1.21",
        "en0": "192.168.1.20",
        "en5": "10.0.0.9",
        "en6": "11.1.1.1",
    }
    entries = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address)]
        for name, address in addresses.items()
    }
    states = {name: SimpleNamespace(isup=name != "en5") for name in addresses}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: states)
    assert list(network.local_addresses().values()) == ["en0", "en1", "utun4", "bridge0"]
