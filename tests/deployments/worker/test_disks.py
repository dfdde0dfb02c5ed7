import asyncio
import threading

import pytest

from deployments.worker import disks
from servicer.config import ModelConfig


def test_a_slow_pull_reports_progress_to_a_ray_that_sends_into_its_generator(monkeypatch):
    arrived = threading.Event()

    async def obtain(config, files, report):
        report(0.25)
        await asyncio.to_thread(arrived.wait, 10)

    monkeypatch.setattr(disks, "obtain_files", obtain)
    pulling = disks._pull(ModelConfig(model="test/tiny"), None)
    assert [next(pulling), pulling.send(0.01)] == [0.25, 0.25]
    arrived.set()
    with pytest.raises(StopIteration):
        while True:
            pulling.send(0.01)
