"""Signal handling, logging and sleep prevention for a command that runs until it is stopped."""

import contextlib
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import macos
from mlx_fleet.cli.terminal.command_log import CommandLog


@dataclass(slots=True)
class Run:
    """The state of a long-running command: its journal and the stop signals it has received."""

    log: CommandLog
    # A plain count and not an Event, because a signal handler that takes a lock can deadlock.
    signals: int = 0

    @property
    def stopping(self) -> bool:
        return self.signals > 0

    @property
    def force_stop(self) -> bool:
        """Whether a second signal has come, which means: do not wait for running requests."""
        return self.signals > 1

    def pause(self, seconds: float) -> None:
        """Sleep for `seconds`, or until a stop signal comes."""
        deadline = time.monotonic() + seconds
        while not self.stopping and time.monotonic() < deadline:
            time.sleep(0.05)


@contextlib.contextmanager
def running(command: str) -> Iterator[Run]:
    """Set up a long-running command: its log file, signal handlers, file limit and caffeinate."""
    run = Run(CommandLog(macos.log_folder() / f"{command}.log"))

    def count_signal(number: int, frame: FrameType | None) -> None:
        # A terminal that closes may send SIGHUP twice.
        run.signals = max(run.signals, 1) if number == signal.SIGHUP else run.signals + 1

    stop_signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP
        stop_signals.append(signal.SIGHUP)
    previous = {number: signal.signal(number, count_signal) for number in stop_signals}
    macos.raise_open_file_limit()
    try:
        with macos.kept_awake():
            yield run
    except CommandError as error:
        run.log.record(f"Error: {error}")
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        run.log.close()
