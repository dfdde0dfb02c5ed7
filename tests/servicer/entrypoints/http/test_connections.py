"""Connections on which a request never arrives, or never ends."""

import asyncio
import contextlib
import functools
import socket
import threading

import pytest

from servicer.protocol import limits
from servicer.protocol.listening import ListenOptions
from tests.support.bodies import HELLO
from tests.support.http_server import scripted_api

POST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(limits, "SLOW_SENDER_S", 0.5)
    monkeypatch.setattr("servicer.entrypoints.http.connections.TICKS_PER_SWEEP", 1)
    options = functools.partial(ListenOptions, keep_alive_timeout_s=2)
    monkeypatch.setattr("servicer.standalone.ListenOptions", options)
    with scripted_api() as api:
        yield api


def connect(address, sent=b""):
    connection = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), 30)
    connection.sendall(sent)
    return connection


def read_to_the_end(connection):
    with connection, connection.makefile("rb") as file, contextlib.suppress(ConnectionResetError):
        return file.read()
    return b""


def test_silent_and_half_sent_connections_are_closed_and_a_slow_answer_is_not(hasty):
    url, release = hasty.server.url, asyncio.Event()
    hasty.script("Hello", release, " there")
    with hasty.openai.chat.completions.create(model="tiny", messages=HELLO, stream=True) as stream:
        silent = [connect(url, sent) for sent in (b"", b"POST /v1/co", POST) * 20]
        silent.append(connect(hasty.server.grpc_address))
        in_its_body = connect(url, POST + b'\r\n{"prompt"')
        for connection in silent:
            assert b"HTTP/1.1" not in read_to_the_end(connection)
        assert b"408 Request Timeout" in read_to_the_end(in_its_body)
        hasty.server.loop.call_soon_threadsafe(release.set)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "Hello there"


def test_a_body_that_only_trickles_is_refused(hasty):
    connection, over = connect(hasty.server.url, POST + b"\r\n"), threading.Event()

    def trickle():
        with contextlib.suppress(OSError):
            while not over.wait(0.1):
                connection.sendall(b" ")

    threading.Thread(target=trickle, daemon=True).start()
    with connection:
        assert b"408" in connection.recv(100)
        over.set()


def test_a_half_sent_second_request_is_closed_too(hasty):
    connection = connect(hasty.server.url, HEALTH)
    assert b"200 OK" in connection.recv(100)
    connection.sendall(b"GET /hea")
    assert b"HTTP/1.1" not in read_to_the_end(connection)
