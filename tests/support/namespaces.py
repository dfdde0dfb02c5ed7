"""Two network namespaces with one link between them and no route out, and a capture of that link.

Run as a program, this writes each frame that crosses the link to a file, after its length.
"""

import contextlib
import socket
import struct
import subprocess
import sys
from dataclasses import dataclass

LINK = "fleet0"
ALL_PROTOCOLS = 3
# Ray finds a driver's node among the processes that it can see.
OWN_PROCESSES = ["--pid", "--mount-proc", "--kill-child"]


@dataclass(frozen=True)
class Host:
    address: str
    pid: int
    has_own_processes: bool = False

    def command(self, *arguments):
        """`arguments` as a command that runs on this host."""
        enter = ["nsenter", f"--target={self.pid}", "--user", "--net", "--mount", "--wd=/"]
        if self.has_own_processes:
            enter.append(f"--pid=/proc/{self.pid}/ns/pid_for_children")
        return [*enter, "--preserve-credentials", *map(str, arguments)]

    def run(self, *arguments, **options):
        command = self.command(*arguments)
        done = subprocess.run(command, capture_output=True, text=True, timeout=90, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def can_make_namespaces():
    with contextlib.suppress(OSError):
        trial = ["unshare", "--map-root-user", "--net", *OWN_PROCESSES]
        trial += ["ip", "link", "add", "type", "veth"]
        return subprocess.run(trial, capture_output=True).returncode == 0
    return False


@contextlib.contextmanager
def _running(command):
    """A process that has printed its first line. It is ended with the block."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def linked_hosts():
    hold = ["--net", "--mount", "sh", "-c", "echo ready && exec cat"]
    with _running(["unshare", "--map-root-user", *hold]) as outer:
        first = Host("10.213.0.1", outer.pid)
        with _running(first.command("unshare", *OWN_PROCESSES, *hold)) as inner:
            second = Host("10.213.0.2", inner.pid, has_own_processes=True)
            first.run("ip", "link", "add", LINK, "type", "veth", "peer", LINK, "netns", inner.pid)
            for host in (first, second):
                host.run("ip", "address", "add", f"{host.address}/30", "dev", LINK)
                for link in ("lo", LINK):
                    host.run("ip", "link", "set", link, "up")
            yield first, second


def capturing(host, path):
    return _running(host.command(sys.executable, "-P", __file__, path))


def ipv4_payloads(path):
    """The payloads in a capture, by protocol, addresses and ports."""
    flows, data, start = {}, path.read_bytes(), 0
    while start + 4 <= len(data):
        end = start + 4 + int.from_bytes(data[start : start + 4])
        frame, start = data[start + 4 : end], end
        if frame[12:14] != b"\x08\x00":
            continue
        packet = frame[14:]
        segment = packet[4 * (packet[0] & 15) :]
        is_tcp = packet[9] == socket.IPPROTO_TCP
        if payload := segment[4 * (segment[12] >> 4) :] if is_tcp else segment:
            flow = (packet[9], packet[12:20], *struct.unpack("!HH", segment[:4]))
            flows.setdefault(flow, bytearray()).extend(payload)
    return flows


if __name__ == "__main__":
    with (
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ALL_PROTOCOLS)) as tap,
        open(sys.argv[1], "wb", buffering=0) as file,  # noqa: PTH123
    ):
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
        tap.bind((LINK, 0))
        print("ready", flush=True)
        while frame := tap.recv(1 << 18):
            file.write(len(frame).to_bytes(4) + frame)
