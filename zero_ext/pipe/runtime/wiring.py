"""What a rank's executor needs that stays the same from step to step, and the connections for it."""

import json
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE

from zero_ext import comm
from zero_ext.engine_view import OwnPipelineEngine
from zero_ext.pipe.runtime import results
from zero_ext.pipe.runtime.clock import Clock
from zero_ext.pipe.runtime.stage import Stage
from zero_ext.pipe.runtime.tensor_parallel import ReplicatedTensors
from zero_ext.pipe.runtime.transport import Transport
from zero_ext.plan.schedules import Placement


@dataclass(frozen=True)
class Wiring:
    placement: Placement
    rank: int  # within the pipeline
    device: torch.device
    stages: dict[int, Stage]
    pipeline: comm.Group
    process_group: Any  # of the same ranks
    stage_peers: comm.Group  # the ranks that run the same stages: replicas and tensor-parallel ranks
    pass_peers: comm.Group | None  # those of them with which the layers themselves communicate
    replicated: ReplicatedTensors | None  # under tensor parallelism
    transport: Transport
    clock: Clock

    def share(self, value: Any) -> Any:
        """Give the whole pipeline what the loss stage has."""
        source = self.pipeline.ranks[self.placement.rank_of(self.placement.stages - 1)]
        return results.share(value, source, self.pipeline, self.process_group, self.device)


def connect(engine: OwnPipelineEngine, placement: Placement, overlap: bool) -> Wiring:
    """Collective over all ranks."""
    grid, device = engine.grid, engine.device
    pipeline, process_group = comm.group(grid.pp_group, "a pipeline transfer"), grid.get_pipe_parallel_group()
    # NCCL wants every rank of a group in the group's first operation.
    dist.all_reduce(torch.zeros(1, device=device), group=process_group)
    stage_peers = comm.group(grid.topology().get_axis_list("pipe", engine.stage_id), "a stage's pass")
    if overlap:
        # Every replica goes by the first, since ranks that share a stage must run it in one order.
        nodes = stage_peers.broadcast(json.dumps(pipeline.nodes()).encode(), stage_peers.ranks[0])
        placement = placement.across(json.loads(nodes))

    replicated, pass_peers = None, None
    if engine.is_model_parallel:
        group = grid.get_slice_parallel_group()
        replicated = ReplicatedTensors(group, engine.is_pipe_partitioned, engine.is_grad_partitioned)
        pass_peers = comm.group(dist.get_process_group_ranks(group), "a stage's pass")
    if any(isinstance(layer, MoE) and layer.ep_size > 1 for layer in engine.module.modules()):
        pass_peers = stage_peers

    clock = Clock(device, engine.timers if engine.wall_clock_breakdown() else None, engine.stages[0].index)
    for stage in engine.stages:
        stage.enter_loss = clock.begin_loss
    stages = {stage.index: stage for stage in engine.stages}
    transport = Transport(pipeline, process_group, device, clock, overlap)
    groups = pipeline, process_group, stage_peers, pass_peers
    return Wiring(placement, engine.stage_id, device, stages, *groups, replicated, transport, clock)
