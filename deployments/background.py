"""Background tasks that repeat for as long as their process lives."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

logger = logging.getLogger(__name__)


def repeat(round_: Callable[[], Awaitable[None]], period_s: float) -> asyncio.Task[None]:
    """Start a task that repeats `round_`. It logs an error that is new, and goes on."""

    async def run() -> None:
        fault = ""
        while True:
            try:
                await round_()
                fault = ""
            except (Exception, asyncio.CancelledError) as error:
                raise_if_cancelled(error)
                if repr(error) != fault:
                    fault = repr(error)
                    logger.exception("%s failed, and will be tried again", round_.__qualname__)
            await asyncio.sleep(period_s)

    return asyncio.create_task(run())


def raise_if_cancelled(error: BaseException) -> None:
    """Raise if this task is being cancelled. gRPC also raises CancelledError for a lost call."""
    task = asyncio.current_task()
    if task and task.cancelling():
        raise asyncio.CancelledError from error
