"""The doctor's checks of this machine."""

import platform
import plistlib
import re
import resource
import socket
from collections.abc import Iterator
from importlib import metadata
from xml.parsers.expat import ExpatError

from mlx_fleet.cli.doctor.finding import Finding
from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import launchd, macos
from mlx_fleet.cli.node.network import local_addresses
from mlx_fleet.cli.node.ray_node import temp_root
from servicer.addresses import is_own_address

OLDEST_MACOS = 14
MDNS_GROUP = "224.0.0.251"
# mlx-lm sets this hard limit when it is imported, and fails if that would raise it.
NEEDED_OPEN_FILES = 4096
SAFE_WIRED_SHARE = 0.9


def check_machine(address: str) -> Iterator[Finding]:
    """Check the platform, limits and network. `address` is this machine's address as a node."""
    yield _platform()
    yield Finding(
        "ok",
        "Versions",
        f"mlx-fleet {metadata.version('mlx-fleet')}, Ray {metadata.version('ray')}, "
        f"Python {platform.python_version()}.",
    )
    yield _open_files()
    yield _socket_paths()
    yield _address(address)
    yield from _multicast(address)
    if macos.is_mac():
        yield Finding(
            "ok",
            "Ray on macOS",
            "Ray does not support clusters of Macs. `up` and `join` turn them on all the same.",
        )
        yield from _wifi(address)
        yield from _wired_limit()
        yield _sleep()
        yield from _service()
        yield from _after_a_power_cut()


def _platform() -> Finding:
    if not macos.is_mac():
        return Finding(
            "warn", "Machine", "Not a Mac, so models run on the CPU.", "Use a small model."
        )
    if platform.machine() != "arm64":
        if macos.tool_output("sysctl", "-n", "sysctl.proc_translated") == "1":
            return Finding(
                "fail", "Machine", "Python runs under Rosetta.", "Reinstall with an arm64 Python."
            )
        return Finding("fail", "Machine", "This Mac has an Intel chip.", "Use Apple Silicon.")
    release = platform.mac_ver()[0]
    if int(release.partition(".")[0] or OLDEST_MACOS) < OLDEST_MACOS:
        return Finding(
            "fail", "Machine", f"macOS {release} is too old.", f"Update to {OLDEST_MACOS} or later."
        )
    return Finding("ok", "Machine", f"Apple Silicon, macOS {release}.")


def _open_files() -> Finding:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < NEEDED_OPEN_FILES:
        return Finding(
            "fail",
            "Open files",
            f"The hard limit is {hard}, and mlx-lm needs {NEEDED_OPEN_FILES}.",
            "Remove `ulimit -n` from your shell's start-up files, and open a new terminal.",
        )
    return Finding("ok", "Open files", "The limit can be raised far enough, and commands raise it.")


def _socket_paths() -> Finding:
    try:
        return Finding("ok", "Socket paths", f"Ray's folder, {temp_root() / 'ray'}, is short.")
    except CommandError as error:
        return Finding("fail", "Socket paths", str(error))


def _address(address: str) -> Finding:
    addresses = local_addresses()
    if address not in addresses:
        return Finding(
            "warn",
            "Address",
            f"{address} is not on a private network, so other Macs may not reach it.",
            "For a cluster, connect to a local network or pass --node-ip.",
        )
    others = [f"{other} ({name})" for other, name in addresses.items() if other != address]
    rest = f" --node-ip can choose {' or '.join(others)}." if others else ""
    return Finding("ok", "Address", f"{address} ({addresses[address]}).{rest}")


def _multicast(address: str) -> Iterator[Finding]:
    """Whether this Mac may send and receive multicast. A switch or a router may still drop it."""
    if address not in local_addresses() or not is_own_address(address):
        return
    group = socket.inet_aton(MDNS_GROUP) + socket.inet_aton(address)
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.settimeout(2)
            probe.bind(("", 0))
            probe.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group)
            probe.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(address))
            probe.sendto(b"?", (MDNS_GROUP, probe.getsockname()[1]))
            probe.recv(1)
    except OSError as error:
        yield Finding(
            "warn",
            "Multicast",
            f"It fails on {address} ({error}), so a code and NAME.local will not find this Mac.",
            "Allow Local Network access in System Settings, or give `join` an address too.",
        )
    else:
        yield Finding("ok", "Multicast", f"This Mac can send and receive it on {address}.")


def _after_a_power_cut() -> Iterator[Finding]:
    if "FileVault is On" in macos.tool_output("fdesetup", "status"):
        yield Finding(
            "warn",
            "FileVault",
            "After a restart, no service starts on this Mac until someone unlocks its disk.",
            "Keep one Mac of the fleet without FileVault, or on an uninterruptible power supply.",
        )
    if re.search(r"^\s*autorestart\s+0", macos.tool_output("pmset", "-g"), re.MULTILINE):
        yield Finding(
            "warn",
            "Power cut",
            "This Mac stays off when the power comes back.",
            "Run: sudo pmset autorestart 1",
        )


def _wifi(address: str) -> Iterator[Finding]:
    ports = macos.tool_output("networksetup", "-listallhardwareports")
    if local_addresses().get(address) in re.findall(r"Port: Wi-Fi\s+Device: (\S+)", ports):
        yield Finding(
            "warn",
            "Wi-Fi",
            f"{address} is on Wi-Fi. `up` and `join` allow for its delays; `ray start` does not.",
            "Prefer a cable. With `ray start`, set RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S=1.",
        )


def _wired_limit() -> Iterator[Finding]:
    if (limit := macos.wired_limit()) and limit > SAFE_WIRED_SHARE * macos.total_memory():
        yield Finding(
            "warn",
            "Wired limit",
            f"The GPU may wire {limit / macos.GIB:.0f} GiB, which can panic the kernel under load.",
            "Restore the default: sudo sysctl iogpu.wired_limit_mb=0",
        )


def _sleep() -> Finding:
    if macos.is_laptop():
        return Finding(
            "warn",
            "Sleep",
            "This Mac sleeps when its lid closes. Only idle sleep is held off.",
            "Keep it open and on power. The other Macs serve while it sleeps.",
        )
    return Finding("ok", "Sleep", "`up`, `join` and `standalone` hold off idle sleep.")


def _service() -> Iterator[Finding]:
    remedy = "Run `mlx-fleet service install` again."
    try:
        job = plistlib.loads(launchd.PLIST.read_bytes())
    except FileNotFoundError:
        return
    except (OSError, ValueError, ExpatError) as error:
        yield Finding("fail", "Service", f"{launchd.PLIST} cannot be read: {error}", remedy)
        return
    if job.get("ProcessType") != "Interactive":
        yield Finding("warn", "Service", "Its ProcessType lets macOS throttle it.", remedy)
    elif not launchd.is_loaded():
        yield Finding("warn", "Service", "It is installed, but launchd has not loaded it.", remedy)
    else:
        yield Finding("ok", "Service", f"Loaded. Its errors go to {launchd.error_log()}.")
