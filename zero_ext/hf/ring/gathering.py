"""``GatheredParameters`` under the ring. The owners lend their layers' weights to the ranks that list them."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import nn

from zero_ext import comm
from zero_ext.checkpoint.masters import LiveOptimizer
from zero_ext.checkpoint.saved.optimizer import Storage
from zero_ext.config.settings import GatherSettings
from zero_ext.gather import GatheredParameters, GatherError, arguments, commit, reports, spread, undeclared
from zero_ext.gather.rounding import Change
from zero_ext.gather.write_check import WriteCheck, largest_change
from zero_ext.hf.pipeline_ranks import PipelineRanks
from zero_ext.hf.replay import absent
from zero_ext.hf.ring.engine import RingEngine
from zero_ext.patching import patches_of
from zero_ext.tensors import become
from zero_ext.zero3.params import OwnShards, is_sharded

_CALL = "GatheredParameters under the ring"
_SCRATCH = 64 * 2**20


def attach(engine: RingEngine) -> None:
    patches_of(engine.core).set(engine.core, "ring_weights", keeper := RingWeights(engine))
    spread.register(keeper.names, keeper)
    if keeper.acts_as_zero_3:
        # Code that goes by the config, as TRL's does, asks each weight whether it must be gathered.
        for weight, name in keeper.names.items():
            is_outer = name not in engine.core.module.layout.private
            if not is_sharded(weight):
                status = ZeroParamStatus.AVAILABLE if is_outer else ZeroParamStatus.NOT_AVAILABLE
                patches_of(engine.core).set(weight, "ds_status", status)


class _Watched:
    """A weight as ``WriteCheck`` sees it, even after its data has been replaced."""

    def __init__(self, weight: nn.Parameter) -> None:
        self._weight = weight

    @property
    def flat(self) -> torch.Tensor:
        return self._weight.data.contiguous().view(-1)


class RingWeights:
    def __init__(self, engine: RingEngine) -> None:
        self.core, self._ring, self._head = engine.core, engine.ring, engine._head
        self._private = self.core.module.layout.private
        self._weights = dict(engine.module.named_parameters())
        self.names = {weight: name for name, weight in self._weights.items()}
        self._held = {name for name, weight in self._weights.items() if not weight.is_meta}
        self._writing: set[str] = set()
        self.acts_as_zero_3 = engine.config.get("zero_optimization", {}).get("stage") == 3

    @property
    def is_computing(self) -> bool:
        return self._ring.wave is not None or self._ring.generation is not None

    @contextmanager
    def gathered(self, tensors: list[Any], modifier_rank: int | None, settings: GatherSettings) -> Iterator[None]:
        """Collective over the job, unless it only reads outer weights or lies within a block that writes them all."""
        listed, writes = sorted(map(self.names.__getitem__, tensors)), modifier_rank is not None
        if self._writing.issuperset(listed) or not (writes or any(name in self._private for name in listed)):
            with nullcontext() if self._writing else self._read(listed, settings):
                yield
            return
        if self._writing:
            raise GatherError("under the ring, a block within a writing one may list only that one's parameters.")
        wanted = self._agree(listed, modifier_rank)
        own = [self._weights[name] for name in sorted(self._held.intersection([*wanted, *listed]))]
        slices = self.core.module.outer.own
        shards = OwnShards([*own, *(slices[weight][1] for weight in own if writes and weight in slices)])
        options = settings.model_dump(exclude={"enabled"})
        block = GatheredParameters(shards, 0 if writes else None, **options)
        with block, self.core.lending(writes), ExitStack() as loans:
            self._lend(wanted, listed, loans)
            with self._read(listed, settings) if modifier_rank is None else self._written(listed, modifier_rank):
                yield

    def _agree(self, listed: list[str], modifier_rank: Any) -> list[str]:
        """The names that some rank lists and lacks."""
        comm.roll_call(_CALL, "No single rank holds all the layers.")
        world, lacking = self._ring.world, [name for name in listed if self._weights[name].is_meta]
        note = [lacking, self._ring.name, repr(modifier_rank), [] if modifier_rank is None else listed]
        notes = [json.loads(text) for text in world.distinct(json.dumps(note).encode())]
        if any(other[1:] != note[1:] for other in notes):
            raise GatherError("the ranks of a ring differ in the model, in modifier_rank, or in what they would write.")
        if modifier_rank is not None and arguments.rank_in(modifier_rank, dist.get_world_size()) is None:
            raise GatherError(f"modifier_rank is {modifier_rank!r}, and the job has {dist.get_world_size()} ranks.")
        return sorted({name for other in notes for name in other[0]})

    def _lend(self, wanted: list[str], listed: list[str], loans: ExitStack) -> None:
        if not wanted:
            return
        mine = {name: self._weights[name] for name in wanted if name in self._held}
        with comm.Failures(self._ring.world, _CALL, GatherError).together():
            if odd := [name for name, weight in mine.items() if type(weight) is not nn.Parameter]:
                raise GatherError(f"{odd[0]} is a {type(mine[odd[0]]).__name__}, which cannot leave its rank.")
        values = PipelineRanks(self.core.module, _CALL).share({name: weight.detach() for name, weight in mine.items()})
        for name in listed:
            if (weight := self._weights[name]).is_meta:
                become(weight, nn.Parameter(values[name], weight.requires_grad))
                loans.callback(absent.give_up, weight, name, None)

    @contextmanager
    def _read(self, listed: list[str], settings: GatherSettings) -> Iterator[None]:
        """Takes back what the block writes, where ZeRO-3 would. An update or a commit within the block stands."""
        policy, site, version = settings.undeclared_writes, reports.call_site(), self.core.weights_version
        discards = self.acts_as_zero_3 and (dist.get_world_size() > 1 or policy != "warn")
        weights = [self._weights[name] for name in listed if discards]
        weights = [weight for weight in weights if type(weight) is nn.Parameter and not is_sharded(weight)]
        stored = {w: (w.data, w.data.clone()) for w in weights if self.names[w] in self._held}
        watched: list[Any] = [] if policy == "ignore" else list(map(_Watched, weights))
        check = WriteCheck(watched, settings.bucket_size)
        with comm.Failures(self._ring.world if policy == "error" else None, _CALL, GatherError).together():
            try:
                yield
                comparisons = check.finish() if version == self.core.weights_version else []
            finally:
                for weight, (data, values) in stored.items() if version == self.core.weights_version else ():
                    weight.data = data.copy_(values)
            if policy == "error" and largest_change(comparisons) is Change.WRITE:
                raise GatherError(undeclared.discarded(dist.get_rank()))
        undeclared.warn_when_known(site, comparisons)

    @contextmanager
    def _written(self, listed: list[str], modifier_rank: int) -> Iterator[None]:
        """The block works on copies. They are stored only if it ends without an error on any rank."""
        weights = [self._weights[name] for name in listed]
        stored = {w: w.data for w in weights if self.names[w] in self._held and not is_sharded(w)}
        if self._head:
            self._head.make_whole()
        self._writing = set(listed)
        try:
            with comm.Failures(self._ring.world, _CALL, GatherError).together():
                for weight, data in stored.items():
                    weight.data = data.clone(memory_format=torch.contiguous_format)
                yield
                if resized := [self.names[weight] for weight, data in stored.items() if weight.shape != data.shape]:
                    raise GatherError(f"the block has changed the shape of {resized[0]}.")
            for weight in weights:
                weight.data = weight.data.to(self.core.device).contiguous()
                dist.broadcast(weight.data.view(-1).view(torch.uint8), modifier_rank)
            values = {weight: weight.data for weight in stored}
        finally:
            self._writing = set()
            for weight, data in stored.items():
                weight.data = data
        slices = (entry for weight, entry in self.core.module.outer.own.items() if weight in values)
        self._store({parameter: part.of(values[part.weight]) for part, parameter in slices} | values)

    def _store(self, values: dict[Any, torch.Tensor]) -> None:
        """Master weights take only the elements that have changed. Under ZeRO-3, the enclosing block sees to them."""
        live = LiveOptimizer.of(self.core)
        self.core.weights_version += 1
        masters: Iterable[Any] = ()
        if live and live.storage not in (Storage.PLAIN, Storage.SHARDED):
            live.wait_for_offload()
            masters = live.masters
        for master in masters:
            for weight, start, size, offset in (slot for slot in master.slots if slot.parameter in values):
                new, old = (tensor.reshape(-1)[start : start + size] for tensor in (values[weight], weight.data))
                commit.copy_changes(master.tensor.data.view(-1)[offset : offset + size], new, old, _SCRATCH)
        for weight, value in values.items():
            weight.data.copy_(value)
