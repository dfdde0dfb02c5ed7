import asyncio

from deployments.background import repeat
from deployments.controller.autoscaler import Autoscaler
from servicer.config import ModelConfig
from tests.support.waiting import until

CONFIG = ModelConfig(model="auto", scale_up_delay_s=5, scale_down_delay_s=60)


def test_the_first_worker_is_wanted_at_once_and_other_changes_after_their_delays():
    demand = Autoscaler()

    def at(now, workers):
        demand.update(CONFIG, workers, now)
        return demand.wanted, demand.kept, demand.busy_since

    demand.count(9, now=0)
    assert [at(0, 0), at(4, 1), at(5, 1)] == [(1, 1, 0), (1, 1, 0), (3, 3, 0)]
    demand.count(-9, now=10)
    assert [at(10, 3), at(11, 3), at(13, 3)] == [(3, 3, 0), (3, 3, 0), (0, 3, None)]
    assert [at(72, 3), at(73, 3)] == [(0, 3, None), (0, 0, None)]


def test_a_request_between_two_looks_counts():
    demand = Autoscaler()
    demand.count(1, now=1)
    demand.count(-1, now=1.1)
    demand.update(CONFIG, 0, now=1.2)
    assert (demand.wanted, demand.used_at) == (1, 1.1)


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
