"""Routers, the controller and workers together, without Ray."""

import time

import pytest

from deployments import timeouts
from deployments.controller.controller import FleetController
from deployments.router import router as router_module
from deployments.spec import ReplicaTarget
from servicer.protocol.errors import InternalError, UnavailableError
from tests.support.in_process_fleet import finish, in_process_fleet
from tests.support.waiting import until


async def test_the_demand_of_two_routers_adds_up_for_the_autoscaler(monkeypatch):
    scaling = {"min_replicas": 1, "target_requests_per_replica": 2, "scale_up_delay_s": 0}
    async with in_process_fleet(monkeypatch, routers=2, **scaling) as fleet:
        first, second = await fleet.add_worker(), fleet.add_node()
        tasks = fleet.ask([1], "a") + fleet.ask([2], "b")
        await until(lambda: len(first.rows) == 2 and len(fleet.controller.table.machines) == 2)
        assert len(fleet.workers) == 1
        tasks += fleet.ask([3], "c", router=1)
        await until(lambda: fleet.states(0) == fleet.states(1) == dict.fromkeys("01", "serving"))
        await finish([first, second], tasks)


async def test_a_drain_moves_the_streams_of_two_routers_and_cuts_none(monkeypatch):
    monkeypatch.setattr(timeouts, "MIGRATE_AFTER_S", 0)
    monkeypatch.setattr(timeouts, "KV_PEER_LINGER_S", 0)
    async with in_process_fleet(monkeypatch, routers=2) as fleet:
        first = await fleet.add_worker()
        tasks = fleet.ask([1], "a") + fleet.ask([2], "b", router=1)
        await until(lambda: len(first.rows) == 2)
        second = await fleet.add_worker()
        fleet.controller.set_drained("0", drained=True)
        await until(lambda: fleet.states(0) == fleet.states(1) == {"1": "serving"})
        await finish([second], tasks)
        assert [request.resumed for request in second.started] == [(1,), (1,)]


async def test_two_routers_serve_and_fail_over_with_no_controller(monkeypatch):
    async with in_process_fleet(monkeypatch, routers=2) as fleet:
        first, second = await fleet.add_worker(), await fleet.add_worker()
        fleet.control_loop.cancel()
        await fleet.controller.close()
        tasks = [task for n in range(4) for task in fleet.ask([n], str(n), router=n % 2)]
        await until(lambda: len(first.rows) == len(second.rows) == 2)
        first.state = "failed"
        await finish([first, second], tasks)
        assert len(second.started) == 4


async def test_a_load_that_hangs_is_timed_out_and_the_request_is_served_by_another_mac(monkeypatch):
    monkeypatch.setattr(timeouts, "PROGRESS_DEADLINE_S", 1)
    async with in_process_fleet(monkeypatch, min_replicas=1, max_replicas=1) as fleet:
        fleet.add_node().state = "loading"
        await until(lambda: fleet.states() == {"0": "loading"})
        await finish([fleet.add_node()], fleet.ask([1], "waiting"))
        (failed,) = (w for w in fleet.routers[0].status().workers if w.state == "failed")
        assert (failed.machine.name, failed.detail) == (
            "0",
            "Its load has made no progress for 1 s.",
        )


async def test_an_exception_in_a_healthy_worker_fails_one_request_and_is_logged(
    monkeypatch, caplog
):
    async with in_process_fleet(monkeypatch) as fleet:
        engine = await fleet.add_worker()
        engine.error = KeyError("a secret")
        with pytest.raises(InternalError, match=r"^The worker failed with KeyError\.$"):
            await fleet.ask([1], "unlucky")[0]
        assert (len(engine.started), fleet.states()) == (1, {"0": "serving"})
        assert "KeyError: 'a secret'" in caplog.text

        engine.error, engine.status = None, lambda: 1 / 0
        await until(lambda: "A heartbeat to" in caplog.text)
        assert "ZeroDivisionError" in caplog.text
        await finish([engine], fleet.ask([1], "next"))
        (replica,) = fleet.controller.table.spec.replicas.values()
        assert (replica.target, fleet.states()) == (ReplicaTarget.RUN, {"0": "serving"})


async def test_a_request_between_two_reports_counts_as_demand(monkeypatch):
    monkeypatch.setattr(router_module, "DEMAND_WINDOW_S", 600)
    started = time.time()
    async with in_process_fleet(monkeypatch) as fleet:
        await finish([await fleet.add_worker()], fleet.ask([1], "brief"))
        assert fleet.routers[0].demand([], []).sequences == {"tiny": 1}
        monkeypatch.setattr(router_module, "DEMAND_WINDOW_S", 0)
        assert fleet.routers[0].demand([], []).sequences == {"tiny": 0}
        assert started <= fleet.routers[0].demand([], []).used_at["tiny"] <= time.time()


async def test_a_start_that_serve_refuses_backs_off_and_says_why(monkeypatch):
    async def refuse(spec):
        raise RuntimeError("no")

    async with in_process_fleet(monkeypatch) as fleet:
        fleet.start_replica = refuse
        fleet.add_node()
        await until(lambda: fleet.routers[0].health("tiny").failed)
        assert "Serve did not take it: RuntimeError('no')" in fleet.routers[0].health("tiny").reason
        await until(lambda: not fleet.controller.table.spec.replicas)
        assert fleet.controller.table.spec.replicas_started == 1


async def test_a_fleet_that_was_stopped_leaves_no_revision_to_the_next(monkeypatch):
    async def absent(config):
        raise UnavailableError("The folder does not exist.")

    async with in_process_fleet(monkeypatch) as fleet:
        await fleet.add_worker()
        last, stopped = fleet.controller.table, fleet.controller
        fleet.workers, fleet.resolve = {}, absent
        fleet.controller = FleetController("fleet", last.spec.config, fleet, last)
        await stopped.close()
        await until(lambda: fleet.routers[0].health("tiny").failed)
        assert not fleet.workers
