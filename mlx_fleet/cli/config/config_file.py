"""Reads serve_config.yaml, completes it from the default one, and applies a command's options."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from servicer.config import ConfigError, FleetConfig, parse_config
from servicer.config_values import as_list, model_reference, revision_in_address
from servicer.keys import shareable_args

FILE_NAME = "serve_config.yaml"
MAX_FILE_BYTES = 1024 * 1024


@dataclass(frozen=True, slots=True)
class Overrides:
    """The command-line options that override the config file."""

    model: str | None = None
    host: str | None = None
    http_port: int | None = None
    grpc_port: int | None = None
    enable_request_statistics: bool = False


@dataclass(frozen=True, slots=True)
class Settings:
    """A loaded config file: the fleet's config and Ray Serve's."""

    path: Path
    fleet: FleetConfig
    # Ray Serve's config. Its one application has no `args`: those are in `fleet`.
    serve: dict[str, Any]

    @property
    def host(self) -> str:
        return str(self.serve["http_options"]["host"])

    @property
    def http_port(self) -> int:
        return int(self.serve["http_options"]["port"])

    @property
    def grpc_port(self) -> int:
        return int(self.serve["grpc_options"]["port"])

    @property
    def uses_tls(self) -> bool:
        return bool(self.serve["http_options"].get("ssl_certfile"))

    def for_serve(self) -> dict[str, Any]:
        """The complete config to deploy, with the fleet's `args` put back and API keys hashed."""
        (application,) = self.serve["applications"]
        return {**self.serve, "applications": [{**application, "args": shareable_args(self.fleet)}]}


def default_path() -> Path:
    """The built-in config. It is a copy of the repository's file, which is for users to edit."""
    return Path(__file__).parents[2] / FILE_NAME


def load_settings(path: Path | None, overrides: Overrides) -> Settings:
    """Load `path`, or else ./serve_config.yaml, or else the built-in config."""
    if path is None:
        path = Path(FILE_NAME) if Path(FILE_NAME).exists() else default_path()
    path = path.expanduser().absolute()
    try:
        return _settings(path, overrides)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _settings(path: Path, overrides: Overrides) -> Settings:
    written = _read(path)
    serve = _with_defaults(written, _read(default_path()))
    args = serve["applications"][0].pop("args")
    if overrides.model is not None:
        try:
            model = overrides.model.strip()
            args["models"] = [
                {"model": model_reference(model, Path()), "revision": revision_in_address(model)}
            ]
        except ValueError as error:
            raise ConfigError(f"--model: {error}.") from None
    if overrides.enable_request_statistics:
        args["enable_request_statistics"] = True
    if "api_keys" in args:
        # The loader yields a number only if str() gives back exactly what was written.
        keys = as_list(args["api_keys"])
        args["api_keys"] = [str(key) if type(key) in (int, float) else key for key in keys]
    fleet = parse_config(args, folder=path.parent)

    if path != default_path():
        # The built-in file skips this check, which imports Ray and so takes seconds. A test checks
        # that file instead.
        from mlx_fleet.cli.config.serve_schema import check_serve_config

        check_serve_config(serve)
    http, grpc = serve["http_options"], serve["grpc_options"]
    for key in ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs"):
        if http.get(key):
            http[key] = str(path.parent / Path(http[key]).expanduser())
    http["host"] = overrides.host or http["host"]
    http["port"] = _port(overrides.http_port or http["port"], "http_options.port")
    grpc["port"] = _port(overrides.grpc_port or grpc["port"], "grpc_options.port")
    return Settings(path, fleet, serve)


def _port(value: object, key: str) -> int:
    port = int(float(str(value)))
    if not 0 < port < 65536:
        raise ConfigError(f"{key}: {port} is not a port from 1 to 65535.")
    return port


def _with_defaults(written: dict[str, Any], default: dict[str, Any]) -> dict[str, Any]:
    """Fill in what the user's file leaves out from the built-in file."""
    if misplaced := written.keys() & FleetConfig.model_fields:
        key = misplaced.pop()
        raise ConfigError(f"{key!r} belongs under `args`, in the entry of `applications`.")
    (default_application,) = default.pop("applications")
    match written.pop("applications", None):
        case None:
            application = default_application
        case [{"args": dict()} as entry]:
            application = _merged(entry, {**default_application, "args": None})
        case [dict() as entry] if entry.get("args") is None:
            application = _merged(entry, default_application)
        case [dict()]:
            raise ConfigError("`args` must hold keys, such as `models`.")
        case _:
            raise ConfigError(
                "`applications` must be a list with one entry. Put several models under its "
                "`args.models`; run other applications with `serve run`."
            )
    serve = {**_merged(written, default), "applications": [application]}
    grpc = serve["grpc_options"]
    functions = grpc["grpc_servicer_functions"] if isinstance(grpc, dict) else None
    if isinstance(functions, list):
        needed = default["grpc_options"]["grpc_servicer_functions"]
        functions.extend([function for function in needed if function not in functions])
    return serve


def _merged(written: Any, default: Any) -> Any:
    if not (isinstance(written, dict) and isinstance(default, dict)):
        return default if written is None else written
    return {key: _merged(written.get(key), default.get(key)) for key in {**default, **written}}


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        hint = " To serve a model, use --model." if not os.path.isfile(path) else ""  # noqa: PTH113
        raise ConfigError(f"The config file cannot be read: {error.strerror}.{hint}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError("This is not a config file: it is larger than 1 MiB.")
    try:
        # From bytes, PyYAML honours a byte-order mark, for UTF-16 too.
        document = yaml.load(content, _StrictYamlLoader)
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold an API key.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        hint = _hint(content, error)
        raise ConfigError(f"Line {line} is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise ConfigError("The file is not plain UTF-8 text. Save it as such.") from None
    except RecursionError:
        raise ConfigError("The file is nested too deeply.") from None
    if not isinstance(document, dict):
        raise ConfigError("The file must hold keys, such as `applications`.")
    return document


def _hint(content: bytes, error: yaml.MarkedYAMLError) -> str:
    """A hint about a tab or a no-break space, which an editor does not show."""
    if "\\t" in str(error.problem):
        return " Indent with spaces, not tabs."
    before, found, _ = content.partition("\N{NO-BREAK SPACE}".encode())
    line = before.count(b"\n") + 1
    return f" Line {line} has a no-break space; type a plain one." if found else ""


class _StrictYamlLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key and never alters a scalar.

    A value that YAML would change, as it changes 0123 to 83, stays a string.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                problem = f"the key {name!r} appears twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)

    def construct_exactly(self, node: yaml.ScalarNode) -> Any:
        try:
            value = yaml.SafeLoader.yaml_constructors[node.tag](self, node)
        except ValueError:
            return node.value
        return value if isinstance(value, int | float) and str(value) == node.value else node.value


for _kind in ("int", "float", "timestamp"):
    _StrictYamlLoader.add_constructor(
        f"tag:yaml.org,2002:{_kind}", _StrictYamlLoader.construct_exactly
    )
