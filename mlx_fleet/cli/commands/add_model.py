"""`mlx-fleet models add` and `remove`: edit the config's list of models, and apply it."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from mlx_fleet.cli.commands.reload import apply_config, running_settings
from mlx_fleet.cli.config import model_list
from mlx_fleet.cli.config.config_file import (
    FILE_NAME,
    Overrides,
    Settings,
    default_path,
    load_settings,
)
from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node.connection import Connection, connected, prepare_for_ray, say
from mlx_fleet.cli.node.launch import Launch
from mlx_fleet.cli.node.ray_node import offered_memory
from mlx_fleet.cli.supervisor.record_store import RecordStore
from mlx_fleet.cli.terminal.command_log import plain
from servicer.config import MAIN, ModelConfig
from servicer.machine import machine_name
from servicer.model_names import ModelNames, short_name

ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config", help="A config file. Default: the running one, or ./serve_config.yaml."
    ),
]


def add(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face id, a folder, or a model that LM Studio has.")
    ],
    name: Annotated[str | None, typer.Option(help="What clients send. Default: the id.")] = None,
    base: Annotated[
        str | None,
        typer.Option(help="For a LoRA adapter: its base model. Default: the one that it names."),
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Check that a model fits, download it, write it into the config, and serve it.

    A LoRA adapter is attached to its base model.
    """
    prepare_for_ray()
    from mlx_fleet.cli.config.new_adapter import is_lora_adapter
    from mlx_fleet.cli.config.new_model import config_of, entry_for

    new = config_of(entry := entry_for(model, name))
    if is_lora_adapter(new):
        _add_adapter(name or short_name(new.model), new, base, config)
        return
    if base:
        raise CommandError(plain(f"--base is for a LoRA adapter, and {new.model} is a model."))
    with _running_fleet() as fleet:
        settings = _settings_to_edit(config, fleet)
        if listed := _listed_as(new, settings.fleet.models, is_named=bool(name)):
            say(f"{settings.path} has this model already, as {listed}.")
            return
        _check_files(new)
        if not _can_stay_loaded(new, settings.fleet.models, _offers(fleet)):
            say(f"{new.name} will be loaded when asked for, in turn with other such models.")
            entry["min_replicas"] = 0
        # Otherwise a worker starts at once, and downloads to its own Mac.
        if fleet is None or "min_replicas" in entry:
            _download(new)
        model_list.add_entry(path := _own_file(settings), entry)
        _serve(fleet, path, new.name)


def _add_adapter(name: str, new: ModelConfig, named_base: str | None, config: Path | None) -> None:
    from mlx_fleet.cli.config.new_adapter import find_base

    if new.revision != MAIN:
        raise CommandError("An adapter comes from `main`. Download another revision to a folder.")
    with _running_fleet() as fleet:
        settings = _settings_to_edit(config, fleet)
        models = settings.fleet.models
        if listed := _listed_as(new.model_copy(update={"name": name}), models, is_named=True):
            say(f"{settings.path} has this adapter already, as {listed}.")
            return
        base = find_base(name, new.model, models, named_base)
        say(f"{name} is an adapter of {base.name}.")
        model_list.add_adapter(path := _own_file(settings), models.index(base), name, new.model)
        _serve(fleet, path, name)


def _own_file(settings: Settings) -> Path:
    """The config's file, or a copy of the built-in one in the working folder."""
    if settings.path == default_path():
        return Path(shutil.copyfile(settings.path, FILE_NAME)).absolute()
    return settings.path


def remove(
    name: Annotated[str, typer.Argument(help="A served name.")], config: ConfigOption = None
) -> None:
    """Stop serving a model, and take it out of the config. Its files stay on the disks."""
    prepare_for_ray()
    with _running_fleet() as fleet:
        settings = _settings_to_edit(config, fleet)
        models = settings.fleet.models
        adapters = [adapter for model in models for adapter in model.adapters]
        if (meant := ModelNames(models, adapters).find(name)) is None:
            names = ", ".join([*(model.name for model in models), *adapters])
            raise CommandError(plain(f"{settings.path} has no model {name!r}. It has {names}."))
        if len(models) == 1 and meant not in adapters:
            raise CommandError("A fleet needs a model. Add another first, or run `mlx-fleet down`.")
        gone = {meant, *(own for model in models if model.name == meant for own in model.adapters)}
        for caller, limits in settings.fleet.callers.items():
            if listed := gone.intersection(limits.models or ()):
                raise CommandError(
                    plain(f"First take {min(listed)} out of callers.{caller}.models.")
                )
        _take_out(settings.path, models, meant)
        if fleet:
            apply_config(settings.path)
    say(f"Removed {meant} from {settings.path}.")
    say("Its files stay. `mlx-fleet models delete` frees the disk that they take.")


@contextlib.contextmanager
def _running_fleet() -> Iterator[Connection | None]:
    with contextlib.ExitStack() as stack:
        try:
            fleet = stack.enter_context(connected())
        except CommandError:
            if Launch.find():
                raise
            fleet = None
        yield fleet


def _settings_to_edit(path: Path | None, fleet: Connection | None) -> Settings:
    """The config that says what is served. That is the fleet's own copy if no user's file does."""
    if (launch := Launch.find()) is None:
        # The built-in config would replace that of a fleet that `serve run` started.
        return load_settings(path or (Path(FILE_NAME) if fleet else None), Overrides())
    settings, overrides = running_settings(path, launch)
    if overrides.model or settings.path == default_path():
        return load_settings(RecordStore(launch.fleet).config_copy, Overrides())
    return settings


def _listed_as(new: ModelConfig, models: list[ModelConfig], *, is_named: bool) -> str | None:
    """The name under which the config has this model. Raise if another model has the new name."""
    for model in models:
        if (location := model.adapters.get(new.name)) == new.model:
            return new.name
        if location:
            raise CommandError(plain(f"{new.name} already means {location}. Give another --name."))
        is_same = (model.model, model.revision) == (new.model, new.revision)
        has_name = new.name in (model.name, *model.aliases)
        if is_same and (has_name or not is_named):
            return model.name
        if has_name:
            raise CommandError(
                plain(f"{new.name} already means {model.model}. Give another --name.")
            )
    return None


def _check_files(new: ModelConfig) -> None:
    from mlx_fleet.cli.doctor.config_checks import check_models

    for finding in check_models([new], as_head=True):
        if finding.level == "fail":
            raise CommandError(plain(finding.message))
        if finding.level == "warn":
            say(f"Warning: {finding.message} {finding.remedy}")


def _offers(fleet: Connection | None) -> list[tuple[str, int]]:
    """The name of each Mac that may run a model, and the memory that it offers."""
    if fleet is None:
        return [(machine_name(), offered_memory(None))]
    from deployments.ray.nodes import live_nodes

    names, drained = fleet.nodes(), fleet.routing_table().spec.drained
    offers = [(names.get(node.id, node.name), node.memory_bytes) for node in live_nodes()]
    return [(name, memory) for name, memory in offers if name not in drained]


def _can_stay_loaded(
    new: ModelConfig, others: list[ModelConfig], offers: list[tuple[str, int]]
) -> bool:
    """Whether the model can stay loaded and keep no other out. Raise if it could never load."""
    from mlx_fleet.cli.doctor.fit_checks import MemoryFit

    fit = MemoryFit([*others, new], offers)
    for finding in fit.findings[new.name]:
        if finding.level == "fail":
            raise CommandError(plain(f"{finding.message} {finding.remedy}"))
        say(finding.message)

    def fits_with(loaded: dict[str, int]) -> bool:
        return fit.shortfalls(loaded).keys() <= fit.shortfalls(loaded | {new.name: 0}).keys()

    if not fits_with({}):
        resident = ", ".join(model.name for model in others if model.min_replicas != 0)
        raise CommandError(
            plain(
                f"{new.name} does not fit beside the models that stay loaded: {resident}. Remove "
                "one, join another Mac, or give some `min_replicas: 0`, so that they take turns."
            )
        )
    return all(fits_with({model.name: 1}) for model in others if model.min_replicas == 0)


def _download(new: ModelConfig) -> None:
    from servicer.models import source

    shown = set[int]()

    def report(progress: float) -> None:
        if (percent := int(progress * 10) * 10) not in shown:
            shown.add(percent)
            say(f"{new.name}: downloading {percent}%")

    source.fetch(new, weights=True, on_progress=report)


def _serve(fleet: Connection | None, path: Path, name: str) -> None:
    """Apply the config that has gained `name`, and undo the edit if that fails."""
    if fleet is None:
        say(f"Added {name} to {path}. No fleet runs here: `mlx-fleet up` starts one.")
        return
    try:
        apply_config(path)
    except CommandError as error:
        if _take_out(path, load_settings(path, Overrides()).fleet.models, name):
            with contextlib.suppress(CommandError):
                apply_config(path)
        raise CommandError(f"{error}\n{plain(name)} has been taken out of {path} again.") from None
    say(f"Added {name} to {path}. Clients can ask for it now.")


def _take_out(path: Path, models: list[ModelConfig], name: str) -> bool:
    """Remove a model or an adapter from the file, and return whether it was there."""
    for index, model in enumerate(models):
        if name == model.name:
            model_list.remove_entry(path, index)
            return True
        if name in model.adapters:
            model_list.remove_adapter(path, index, name)
            return True
    return False
