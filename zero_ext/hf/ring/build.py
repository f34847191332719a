"""Turns the arguments of ``initialize`` for a Transformers model into those for its ring."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zero_ext import comm
from zero_ext.config.settings import PipelineSettings
from zero_ext.config.source import BATCH_KEYS
from zero_ext.errors import ConfigError
from zero_ext.hf.deferred import Deferred
from zero_ext.hf.replay import checks, earlier, to_device
from zero_ext.hf.replay.shards import SetAsideShards
from zero_ext.hf.ring import trial
from zero_ext.hf.ring.module import Layout, RingModule
from zero_ext.hf.ring.outer import OuterWeights, slices_of
from zero_ext.hf.ring.stacks import stacks_of
from zero_ext.pipe import stock
from zero_ext.pipe.budget import setting
from zero_ext.pipe.optim.placeholders import parameter_groups
from zero_ext.plan.ring import owners_of
from zero_ext.plan.schedules import RING, Placement
from zero_ext.tensors import broadcast_from

# These update each element by itself, so a slice of a weight gets the update that it would get within the whole.
_ELEMENTWISE = ("adam", "sgd", "lion", "rmsprop", "adagrad", "adadelta")


def ring_arguments(
    arguments: Mapping[str, Any], settings: PipelineSettings, config: Mapping[str, Any]
) -> tuple[dict[str, Any], PipelineSettings]:
    """The arguments and the settings of the ring's core. Collective. A model that is refused is left as it was."""
    model, device, ranks = arguments["model"], comm.accelerator_device(), settings.stages or 1
    replicas = dist.get_world_size() // ranks
    with checks.together():
        checks.check_arguments(arguments, settings, is_ring=True)
        core_config, core_settings = _for_core(config, settings, replicas)
        parsed = checks.parse(core_config, replicas)
        checks.check_setup(model, core_config, parsed, core_settings, Placement(ranks))
        split = earlier.take_back(model, ranks, settings.partition, is_ring=True)
        shards = SetAsideShards(model)
    with shards:
        with checks.together(), checks.explained(model):
            stacks = stacks_of(model)
            survey = split.survey if split else trial.survey(model, device, stock.engine_dtype(parsed))
        private = survey.private
        chunks = split.partition if split else _chunks(settings, stacks[-1].numbers.stop)
        owners, rank = owners_of(chunks, ranks), dist.get_rank() // replicas
        names = {tensor: name for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers())}
        mine = {t: name for t, name in names.items() if name not in private or owners[private[name]] == rank}
        if not split:
            _copy_from_first_rank(names, device)
        shards.gather(mine, device, to_device.home_of(parsed, device))
    outer = {name: weight for name, weight in model.named_parameters() if name not in private}
    to_device.keep_only(model, mine, set(outer.values()), parsed)
    earlier.remember(model, survey, RING, Placement(ranks), chunks)

    optimizer = arguments.get("optimizer")
    trained = {name: w for name, w in outer.items() if w.requires_grad and (optimizer or parsed.optimizer_name)}
    slices = slices_of(trained, ranks, _may_cut(optimizer, parsed.optimizer_name))
    module = RingModule(model, Layout(ranks, stacks, owners, private, survey.remembered, slices))
    replaced = {"optimizer": optimizer, "model_parameters": arguments.get("model_parameters")}
    _put_slices_in(replaced, model, module.outer, set(outer.values()))
    unused = {"config_params": None, "training_data": None, "args": _without_config(arguments.get("args"))}
    return {"model": module, "config": core_config, **unused, **replaced}, core_settings


def _for_core(
    config: Mapping[str, Any], settings: PipelineSettings, replicas: int
) -> tuple[dict[str, Any], PipelineSettings]:
    """To the core, the micro-batches of a ring's ranks are those of one pipeline."""
    given, core = checks.parse(config, dist.get_world_size()), copy.deepcopy(dict(config))
    count = given.gradient_accumulation_steps * (settings.stages or 1)
    core.update(zip(BATCH_KEYS, (given.train_batch_size, given.train_micro_batch_size_per_gpu, count), strict=True))
    if replicas == 1 and given.zero_enabled and not stock.offloads(given, "param"):
        # There is nobody to shard with. In fp32 on the device, ZeRO would only add a copy of the weights.
        needs_masters = stock.offloads(given, "optimizer") or stock.engine_dtype(given) is not None
        core["zero_optimization"] = {**core["zero_optimization"], "stage": 1} if needs_masters else {"stage": 0}
    if settings.reduce and replicas == 1:
        raise ConfigError("zero_ext.pipeline.reduce has no effect on a ring with a single replica. Remove it.")
    setting.budgets_of(settings, settings.stages or 1)
    if settings.overlap:
        raise ConfigError("zero_ext.pipeline.overlap has no effect under the ring schedule. Remove it.")
    return core, settings.model_copy(update={"schedule": None})


def _without_config(args: Any) -> Any:
    """DeepSpeed refuses a config both in its arguments and on the command line."""
    if args is not None:
        args = copy.copy(args)
        args.deepspeed_config = args.deepscale_config = None
    return args


def _chunks(settings: PipelineSettings, layers: int) -> tuple[int, ...]:
    """One layer a chunk leaves the ranks idle for the shortest time."""
    chunks, ranks = settings.partition or (1,) * layers, settings.stages or 1
    if sum(chunks) != layers:
        raise ConfigError(
            f"zero_ext.pipeline.partition is {list(chunks)}, which makes {sum(chunks)} layers. The model has {layers}."
        )
    if settings.partition is None and layers < ranks:
        raise ConfigError(
            f"The ring has {ranks} ranks, and the model only {layers} layers. Lower zero_ext.pipeline.stages."
        )
    return chunks


def _copy_from_first_rank(names: Mapping[Any, str], device: torch.device) -> None:
    """As DeepSpeed does, for ranks that were seeded differently. A weight still in its file is the same on all."""
    is_loaded = [type(t) in (nn.Parameter, torch.Tensor) and not (t.is_meta or isinstance(t, Deferred)) for t in names]
    unloaded = comm.world("splitting the model").max(*(not loaded for loaded in is_loaded))
    for tensor in (tensor for tensor, skipped in zip(names, unloaded, strict=True) if not skipped and tensor.numel()):
        broadcast_from(0, tensor, device)


def _may_cut(optimizer: Any, configured: str | None) -> bool:
    name = type(optimizer).__name__ if isinstance(optimizer, torch.optim.Optimizer) else configured or ""
    return any(kind in name.lower() for kind in _ELEMENTWISE)


def _put_slices_in(arguments: dict[str, Any], model: nn.Module, outer: OuterWeights, weights: set[Any]) -> None:
    """Each goes where its whole weight stood. One on the meta device is another rank's, and is dropped later."""

    def slice_of(entry: Any) -> Any:
        if isinstance(entry, tuple):
            return entry[0], slice_of(entry[1])
        if entry in outer.own:
            return outer.own[entry][1]
        return nn.Parameter(torch.empty(0, device="meta")) if entry in weights else entry

    for group in parameter_groups(arguments, model, builds_optimizer=True):
        group["params"][:] = map(slice_of, group["params"])
    states = getattr(arguments["optimizer"], "state", {})
    for weight in weights.intersection(states):
        state = states.pop(weight)
        if weight in outer.own:
            part, parameter = outer.own[weight]
            whole = [key for key, value in state.items() if getattr(value, "shape", None) == weight.shape]
            states[parameter] = state | {key: part.of(state[key]).to(weight.device, copy=True) for key in whole}
