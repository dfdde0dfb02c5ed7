"""Join codes, against real supervisors' ports on loopback."""

import contextlib
import os
import plistlib
import ssl
import time

import pytest

from mlx_fleet.cli.commands import join
from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import launchd, tls, token_file
from mlx_fleet.cli.node.launch import Launch
from mlx_fleet.cli.node.ray_node import installed_release
from mlx_fleet.cli.supervisor import discovery, invites, peer_client
from mlx_fleet.cli.supervisor.gossip import ASLEEP_S, Gossip
from mlx_fleet.cli.supervisor.invites import JoinCode
from mlx_fleet.cli.supervisor.options import SupervisorOptions
from mlx_fleet.cli.supervisor.presence import Presence
from mlx_fleet.cli.supervisor.record import FleetRecord
from mlx_fleet.cli.supervisor.record_store import RecordStore
from mlx_fleet.cli.supervisor.state import PeerState
from mlx_fleet.cli.terminal.command_log import CommandLog
from tests.support.waiting import wait_until

TOKEN = "the-fleets-token"
FLEET = tls.fleet_id(TOKEN)


@pytest.fixture
def start(home, monkeypatch):
    """Starts the part of a supervisor that answers, and returns it with its gossip."""
    monkeypatch.setattr(discovery, "local_addresses", dict)
    monkeypatch.setattr(discovery, "SEARCH_S", 4)

    def start(token=TOKEN, folder=FLEET):
        launch = Launch(command="up", head="", fleet=folder)
        options = SupervisorOptions(
            launch=launch, memory=0, address="127.0.0.1", is_pinned=True, port=0
        )
        state = PeerState(id=options.id, release=installed_release())
        gossip = Gossip(token, peer_client.PeerMessage(state=state, record=FleetRecord()))
        presence = Presence(options, token, gossip, CommandLog(home / "log"))
        state = state.model_copy(update={"address": str(presence.endpoint)})
        gossip.share(gossip.own.model_copy(update={"state": state}), time.time() + 600)
        presence.start()
        stack.callback(presence.close)
        return presence, gossip

    with contextlib.ExitStack() as stack:
        yield start


def test_a_code_finds_its_fleet_by_multicast_and_works_once(start):
    start("another-token", tls.fleet_id("another-token"))
    presence, _ = start()
    code = invites.issue(FLEET)
    assert join.get_admitted([f" {str(code).upper()}\n"]).route.peer == presence.endpoint
    assert token_file.known_token() == TOKEN
    with pytest.raises(CommandError, match="wrong, used or expired"):
        invites.redeem(code, [presence.endpoint])


def test_a_wrong_and_an_expired_code_get_the_same_refusal_and_store_nothing(start, mlx_fleet):
    presence, _ = start()
    expired = invites.issue(FLEET)
    (path,) = (RecordStore(FLEET).folder / "invites").iterdir()
    assert expired.secret not in path.name + path.read_text()
    os.utime(path, (0, time.time() - invites.VALID_S - 1))
    codes = expired, JoinCode(FLEET, "a" * 16)
    outcomes = {mlx_fleet("join", code, presence.endpoint) for code in codes}
    assert outcomes == {(1, f"Error: {invites.REFUSAL}\n")}
    assert not token_file.token_path().exists()
    assert "mistyped or cut short" in mlx_fleet("join", str(expired)[:-3]).output


def test_the_secret_goes_to_no_mac_of_another_fleet(start):
    impostor, _ = start("another-token")
    code = invites.issue(FLEET)
    with pytest.raises(CommandError, match="not of this code's fleet"):
        invites.redeem(code, [impostor.endpoint])
    assert invites.use_up(RecordStore(FLEET), code.secret)


def test_any_mac_takes_a_code_that_another_has_issued(start):
    (issuer, _), (other, gossip) = start(), start(folder="elsewhere")
    gossip.call([str(issuer.endpoint)])
    wait_until(lambda: gossip.peers)
    assert invites.redeem(invites.issue(FLEET), [other.endpoint])[0] == TOKEN


@pytest.mark.parametrize("path", ["/exchange", "/stop", "/use-up"])
def test_a_caller_without_the_token_gets_nothing(start, path):
    presence, _ = start()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    body = "" if path == "/exchange" else invites.issue(FLEET).secret
    with peer_client.connection_to(presence.endpoint, context) as connection:
        assert peer_client.post(connection, path, body) == b""
    forged = tls.ssl_context("another-token", is_server=False)
    forged.verify_mode = ssl.CERT_NONE
    with (
        pytest.raises(CommandError),
        peer_client.connection_to(presence.endpoint, forged) as connection,
    ):
        peer_client.post(connection, path, body)
    assert not presence.is_told_to_stop
    assert peer_client.call(presence.endpoint, TOKEN, path, body)


def test_a_service_joins_at_its_installation_and_keeps_no_code(start, mlx_fleet, mac):
    presence, _ = start()
    assert (
        mlx_fleet("service", "install", "join", invites.issue(FLEET), presence.endpoint).code == 0
    )
    arguments = plistlib.loads(launchd.PLIST.read_bytes())["ProgramArguments"]
    assert (arguments[-2:], token_file.known_token()) == (["join", str(presence.endpoint)], TOKEN)


def test_invite_needs_a_running_mac(mlx_fleet):
    assert "where `mlx-fleet up` or `join` is running" in mlx_fleet("invite").output


@pytest.mark.parametrize("host", ["fleet1-mini", "fleet1-mini.local", "studio"])
def test_a_hosts_name_is_no_code(host):
    assert JoinCode.parse(host) is None


def test_a_mac_that_has_slept_tells_the_others_nothing_until_it_has_looked_again(start):
    (presence, gossip), (_, other) = start(), start()
    gossip.share(gossip.own, time.time() - ASLEEP_S - 1)
    with pytest.raises(CommandError):
        peer_client.exchange(presence.endpoint, TOKEN, other.own)
    gossip.share(gossip.own, time.time())
    assert peer_client.exchange(presence.endpoint, TOKEN, other.own).state == gossip.own.state
