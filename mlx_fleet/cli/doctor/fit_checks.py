"""The doctor's checks of whether the models fit, by the rule that places them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from deployments.controller import placement
from deployments.controller.placement.bounds import gib
from mlx_fleet.cli.doctor.finding import Finding
from mlx_fleet.cli.terminal.display import layer_range
from servicer.config import ModelConfig
from servicer.protocol.errors import FleetError

REMEDY = "Use a smaller or more quantised model, or join a Mac with more memory."


class MemoryFit:
    """Whether models fit the Macs: each by itself, and some of them together."""

    def __init__(self, configs: list[ModelConfig], offers: list[tuple[str, int]]) -> None:
        """`offers` has the name of each Mac, and the memory that it offers to models."""
        self._nodes = [
            placement.NodeCapacity(str(n), name, memory) for n, (name, memory) in enumerate(offers)
        ]
        self._fitting: list[placement.ModelNeeds] = []
        self.findings = {config.name: list(self._check_alone(config)) for config in configs}

    def shortfalls(self, min_replicas: Mapping[str, int]) -> dict[str, str]:
        """Why each model that fits alone would lack replicas. The argument overrides the config."""
        models = [
            replace(model, min_replicas=min_replicas.get(model.name, model.min_replicas))
            for model in self._fitting
        ]
        unschedulable = placement.place(models, self._nodes, []).unschedulable
        return {name: own.reason for name, own in unschedulable.items()}

    def _check_alone(self, config: ModelConfig) -> Iterator[Finding]:
        from servicer.models.adapters import open_adapters
        from servicer.models.footprint import footprint, layer_footprint
        from servicer.models.source import is_folder
        from servicer.protocol.adapters import usable

        nodes, fitting = self._nodes, self._fitting
        adapters = usable(open_adapters(config))
        size, low, high = footprint(config, adapters), config.min_replicas, config.max_replicas
        model = placement.ModelNeeds(config.name, "", size, low, high, tuple(config.nodes))
        largest = max(filter(model.may_run_on, nodes), key=lambda node: node.memory, default=None)
        if size is None:
            if not is_folder(config.model):
                message = (
                    f"The size of {config.name} is unknown: neither the disk nor the Hub says."
                )
                remedy = "Check the name and the connection, or set its `memory`."
                yield Finding("warn", "Memory", message, remedy)
        elif largest is None:
            message = (
                f"{config.name} may run only on {', '.join(config.nodes)}, not seen from here."
            )
            yield Finding("warn", "Memory", message, "Check `nodes`, with --head if it has joined.")
        elif config.shards != 1 and (config.shards != "auto" or size.minimum > largest.memory):
            model = replace(
                model, layer_footprint=layer_footprint(config, adapters), shards=config.shards
            )
            findings = list(_check_split(config, model, nodes))
            if all(finding.level == "ok" for finding in findings):
                fitting.append(model)
            yield from findings
        else:
            needed = size.recommended if size.recommended <= largest.memory else size.minimum
            room = f"{gib(largest.memory)} for models on {largest.name}"
            sizes = f"{config.name} needs {gib(needed)} of the {room}."
            if needed > largest.memory:
                yield Finding("fail", "Memory", sizes, REMEDY)
                return
            fitting.append(replace(model, shards=1))
            if size.recommended > largest.memory:
                yield Finding("warn", "Memory", f"{sizes} Little is left for long prompts.", REMEDY)
            else:
                yield Finding("ok", "Memory", sizes)


def check_fit(configs: list[ModelConfig], offers: list[tuple[str, int]]) -> Iterator[Finding]:
    fit = MemoryFit(configs, offers)
    for findings in fit.findings.values():
        yield from findings
    for name, reason in fit.shortfalls({}).items():
        message = f"{name} would not reach its min_replicas: {reason}."
        yield Finding(
            "warn", "Memory", message, "Join another Mac, or give some `min_replicas: 0`."
        )


def _check_split(
    config: ModelConfig, model: placement.ModelNeeds, nodes: list[placement.NodeCapacity]
) -> Iterator[Finding]:
    from servicer.engine.model_runner.splitting import check_splits

    if model.layer_footprint is None and config.shards != "auto":
        message = f"The layers of {config.name} are unknown: neither the disk nor the Hub says."
        yield Finding("warn", "Memory", message, "Run this on a Mac that has the model.")
        return
    plan = placement.place([replace(model, min_replicas=1)], nodes, [])
    if unschedulable := plan.unschedulable.get(model.name):
        remedy = f"{REMEDY} With --head, the Macs that have joined count too."
        yield Finding(
            "fail", "Memory", f"{config.name} does not fit: {unschedulable.reason}.", remedy
        )
        return
    by_id, (replica,) = {node.id: node for node in nodes}, plan.starts
    parts = [
        f"{layer_range(range(*rank.layers))} on {by_id[rank.node].name} "
        f"({gib(rank.memory_request)} of {gib(by_id[rank.node].memory)})"
        for rank in replica.ranks
        if rank.layers
    ]
    yield Finding("ok", "Memory", f"{config.name} is split: {', '.join(parts)}.")
    try:
        check_splits(config)
    except FleetError as error:
        yield Finding("fail", "Model", str(error))
