import json
import logging

import pytest

from servicer.config import parse_config
from servicer.processing.prompts import Prompt
from servicer.serving.call import Call, Options
from servicer.serving.service import Service


@pytest.fixture
def events(caplog):
    """Returns a function that lists the request_stats events logged so far."""
    name = "mlx_fleet.request_stats"
    log = logging.getLogger(name)
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    with caplog.at_level(logging.INFO, name):
        yield lambda: [json.loads(line) for line in lines]
    log.removeHandler(handler)


@pytest.fixture
def make_service(tiny_model):
    async def make(backend, *, statistics=True):
        models = [{"model": str(tiny_model()), "name": "tiny"}]
        config = parse_config({"models": models, "enable_request_statistics": statistics})
        service = Service(config, backend)
        await service.registry.get("tiny")
        return service

    return make


@pytest.fixture
def start():
    """Returns a function that starts an open request, with a prompt of the given length."""

    async def start(service, request, *, prompt=10, n=1, max_tokens=100):
        model = await service.registry.get("tiny")
        request.start(Call(model, [Prompt([7] * prompt)], Options(max_tokens=max_tokens), n))

    return start


@pytest.fixture
def complete(start):
    """Returns a function that runs one request to its end, and gives its id."""

    async def complete(service, request_id=None, **call):
        with service.open("chat", request_id) as request:
            await start(service, request, **call)
            async for _ in request:
                pass
        return request.id

    return complete
