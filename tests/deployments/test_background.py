import asyncio

from deployments.background import repeat
from tests.support.waiting import until


async def test_a_background_loop_outlives_errors_and_logs_each_kind_once(monkeypatch):
    faults, logged = [KeyError(), KeyError(), asyncio.CancelledError(), None, None], []
    monkeypatch.setattr(
        "deployments.background.logger.exception", lambda *line: logged.append(line)
    )

    async def round_():
        if faults and (fault := faults.pop(0)):
            raise fault

    task = repeat(round_, 0)
    await until(lambda: not faults)
    task.cancel()
    await until(task.done)
    assert len(logged) == 2
