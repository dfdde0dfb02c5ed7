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
from mlx_fleet.cli.supervisor.record import FleetRecord, PublishedConfig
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
    assert head.offered == head.asked == []


def test_a_head_without_tls_is_refused_and_never_sent_the_token(mlx_fleet, home, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", StandInHead.token)
    with StandInHead().listening(encrypted=False) as head:
        address = f"127.0.0.1:{head.ray_port}"
        assert "0.2.0 or earlier must be upgraded" in mlx_fleet("join", address).output
        # Nor does the Python client fall back on clear text, for that or this Mac's own cluster.
        with pytest.raises(CommandError, match="does not encrypt"):
            prepare_driver(address)
        macos.log_folder().mkdir(parents=True)
        with Launch(command="join", head=address).noted():
            for address in ("auto", f"localhost:{head.ray_port}"):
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
    assert join.get_admitted([head.address]).token == head.token == path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600


def test_another_release_is_refused_before_ray_starts(mlx_fleet, head):
    head.release = "mlx-fleet 9.9, Ray 2.1.0, Python 3.99"
    outcome = mlx_fleet("join", head.address, stdin=head.token)
    assert outcome.code == 1
    assert f"studio has {head.release}" in outcome.output
    assert "--python 3.99" in outcome.output


def test_a_member_needs_no_other_mac_and_no_equal_release(mlx_fleet, head, monkeypatch):
    assert "in no fleet yet" in mlx_fleet("join").output
    monkeypatch.setenv("RAY_AUTH_TOKEN", head.token)
    head.record = FleetRecord(config=PublishedConfig(version=1, author="studio", serve={}))
    assert join.get_admitted([head.address]).route
    head.release = "mlx-fleet 9.9"
    for words in ([], [head.address], [f"127.0.0.1:{free_port()}"]):
        assert join.get_admitted(words).token == head.token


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
