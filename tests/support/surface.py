"""Lists what a program or a config can rely on, a line for each thing.

`python -m tests.support.surface` prints the list, which is kept for each release.
"""

import dataclasses
import inspect
import sys
import tempfile
import typing
from pathlib import Path

import httpx
import typer
from google.protobuf import descriptor_pool
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

import mlx_fleet
from mlx_fleet.cli.main import app
from servicer import standalone
from servicer.config import FleetConfig, parse_config
from tests.support.standalone import running_standalone
from tests.support.tiny_models import write_tiny_model

SERVICES = ("mlx.grpc.engine.MlxEngine", "mlx_fleet.v1.Fleet", "grpc.health.v1.Health")


def arguments(name, function):
    """With the place of each that has one, and a line for what a call must give."""
    parameters = list(inspect.signature(function).parameters.values())
    for place, parameter in enumerate(parameters):
        is_placed = parameter.kind == parameter.POSITIONAL_OR_KEYWORD
        yield f"{name}({parameter.name}{f' at {place}' * is_placed})"
    needed = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    yield f"{name} needs ({', '.join(needed)})"


def python_names():
    for name in mlx_fleet.__all__:
        thing = getattr(mlx_fleet, name)
        yield name
        if typing.is_typeddict(thing):
            yield from (f"{name}[{key}]" for key in thing.__annotations__)
        elif inspect.isclass(thing) and issubclass(thing, Exception):
            yield from (f"{name} is a {parent.__name__}" for parent in thing.__mro__[1:-2])
        else:
            yield from arguments(name, thing)
            for member, value in inspect.getmembers(thing, inspect.isroutine):
                yield from () if member[0] == "_" else arguments(f"{name}.{member}", value)


def flags(command, path="mlx-fleet"):
    for parameter in command.params:
        yield from (f"{path} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for name, inner in getattr(command, "commands", {}).items():
        yield f"{path} {name}"
        yield from flags(inner, f"{path} {name}")


def config_keys(section, path=""):
    for key, field in section.model_fields.items():
        yield path + key
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if inspect.isclass(kind) and issubclass(kind, BaseModel):
                yield from config_keys(kind, f"{path}{key}.")


def rpcs():
    for service in map(descriptor_pool.Default().FindServiceByName, SERVICES):
        for method in service.methods:
            yield f"{method.full_name} streams {method.server_streaming}"
            messages = [method.input_type, method.output_type]
            for message in messages:
                for field in message.fields:
                    yield f"{field.full_name} = {field.number}, of type {field.type}"
                    messages += {field.message_type} - {None, *messages}


def routes(holder):
    for route in holder.routes:
        yield from (f"{method} {route.path}" for method in getattr(route, "methods", None) or ())
        if inner := getattr(route, "original_router", None):
            yield from routes(inner)


def keys(value, path):
    if isinstance(value, list):
        yield from (key for item in value for key in keys(item, f"{path}[]"))
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{path}.{key}"
        yield from keys(item, f"{path}.{key}")


def served(folder):
    config = parse_config({"models": [str(folder)], "enable_request_statistics": True})
    with (
        running_standalone(config) as server,
        httpx.Client(base_url=server.url, trust_env=False) as http,
    ):
        yield from (f"route {route}" for route in routes(standalone.build_http_app(server.service)))
        fleet = server.service.backend.status()
        event = sys.modules[type(fleet).__module__].FleetEvent(0, "")
        full = dataclasses.replace(
            fleet, idle_machines=(fleet.workers[0].machine,), events=(event,)
        )
        server.service.backend.status = lambda: full
        body = {"prompt": "hello", "max_tokens": 3, "ignore_eos": True}
        reply = http.post("/v1/completions", json=body).raise_for_status()
        yield from keys(http.get("/status").json(), "status")
        yield from keys(http.get(f"/v1/requests/{reply.json()['id']}/stats").json(), "record")
        yield from keys(http.get("/v1/models").json(), "models")
        for family in text_string_to_metric_families(http.get("/metrics").text):
            yield f"metric {family.name}: {family.type}"
            yield from (f"metric {s.name}{{{label}}}" for s in family.samples for label in s.labels)


def surface(folder):
    """The folder has a model."""
    parts = {
        "python": python_names(),
        "command": flags(typer.main.get_command(app)),
        "config": config_keys(FleetConfig),
        "rpc": rpcs(),
    }
    return {f"{kind} {line}" for kind, lines in parts.items() for line in lines} | {*served(folder)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print("\n".join(sorted(surface(write_tiny_model(Path(name))))))
