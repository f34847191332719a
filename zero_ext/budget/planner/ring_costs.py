"""The seconds and the bytes of a ring, for both ways of moving: the batch to the weights, or the weights to the batch.

Layer n belongs to stage n modulo the stages. The ranks of the job that have the same stage are its *replicas*.
"""

import math
from dataclasses import dataclass
from typing import Literal

from zero_ext.budget.planner.costs import GPU, Link

Move = Literal["activations", "weights"]

# The host launches a layer's kernels in about this time, however few tokens there are. The device then waits for it.
HOST_SECONDS_PER_LAYER = 5e-4
HOST_SECONDS_PER_HOP = 2e-4  # to post a receive and a send, and to switch to another caller's state
HOST_SECONDS_PER_COLLECTIVE = 1e-4
USUAL_TOKENS = 2048  # of a micro-batch, since the stages are chosen before any has been seen

_STATE_PER_TRAINED_BYTE = 7  # a gradient, a master weight and Adam's two moments, for 16-bit weights
_NOT_MUCH_LARGER = 1.25
_ABOUT_AS_QUICK = 1.03
_FEW_RANKS = 4


@dataclass(frozen=True)
class RingJob:
    """The figures of a layer are means over the layers."""

    ranks: int
    layers: int
    layer_bytes: float
    trained_bytes: float  # of those
    layer_weights: float  # elements
    active_weights: float  # that a token passes through, which are fewer with experts
    outer_bytes: float  # of what is in no layer, such as the embedding and the head
    is_sharded: bool  # replicas share their layers out among them, as under ZeRO-3
    trained_outer_bytes: float | None = None  # by default all of them if the layers mostly train, and else none
    packed_bytes: float = 0.0  # of a layer's bytes, those of quantized weights, which every replica holds whole

    @property
    def outer_gradient_bytes(self) -> float:
        if self.trained_outer_bytes is not None:
            return self.trained_outer_bytes
        return self.outer_bytes if 2 * self.trained_bytes > self.layer_bytes else 0.0

    @property
    def backward_over_forward(self) -> float:
        """A frozen weight needs no gradient of its own."""
        return 1 + (min(self.trained_bytes / self.layer_bytes, 1) if self.layer_bytes else 0)


def quicker_move(
    job: RingJob, stages: int, hidden_bytes: float, tokens: int, trains: bool, link: Link, layer_seconds: float
) -> Move:
    """For one call. ``layer_seconds`` is one layer's forward time on one rank, or 0 if it has not been measured."""
    if stages == 1:
        return "weights"  # every rank owns every layer, so no batch has anywhere to go
    layer_seconds = layer_seconds or forward_seconds(job, tokens, GPU.flops)
    with_activations = call_seconds(job, stages, "activations", hidden_bytes, trains, link, layer_seconds)
    with_weights = call_seconds(job, stages, "weights", hidden_bytes, trains, link, layer_seconds)
    return "weights" if with_weights < with_activations else "activations"


def choose_stages(job: RingJob, link: Link, flops_per_second: float, hidden_bytes: float, tokens: int) -> int:
    """The quickest ring for training among those that are lean, and of about equally quick ones the largest."""
    candidates = lean_stage_counts(job)
    if job.ranks <= _FEW_RANKS:
        return candidates[-1]  # it idles little and sends the least, and no measured time can change the answer
    layer_seconds = forward_seconds(job, tokens, flops_per_second)

    def seconds(stages: int) -> float:
        move = quicker_move(job, stages, hidden_bytes, tokens, True, link, layer_seconds)
        in_call = call_seconds(job, stages, move, hidden_bytes, True, link, layer_seconds)
        return in_call + update_seconds(job, stages, link)

    times = {stages: seconds(stages) for stages in candidates}
    return max(stages for stages in candidates if times[stages] <= min(times.values()) * _ABOUT_AS_QUICK)


def stage_counts(job: RingJob) -> list[int]:
    """All that can be, from the smallest up."""
    return [stages for stages in range(1, max(min(job.ranks, job.layers), 1) + 1) if job.ranks % stages == 0]


def lean_stage_counts(job: RingJob) -> list[int]:
    """Those whose fullest rank holds not much more of the layers than under ZeRO-3, or else than the leanest does."""
    sizes = {stages: _fullest_rank(job, stages) for stages in stage_counts(job)}
    in_shards = job.layers * (job.layer_bytes + _STATE_PER_TRAINED_BYTE * job.trained_bytes) / job.ranks
    limit = (in_shards + 2 * job.layer_bytes) * _NOT_MUCH_LARGER
    if min(sizes.values()) > limit:
        limit = min(sizes.values()) * _NOT_MUCH_LARGER
    return [stages for stages, size in sizes.items() if size <= limit]


def _fullest_rank(job: RingJob, stages: int) -> float:
    """Its layers with their state, and the two that are on their way."""
    replicas = job.ranks // stages
    with_gradients = job.layer_bytes - job.packed_bytes + job.trained_bytes
    of_optimizer = (_STATE_PER_TRAINED_BYTE - 1) * job.trained_bytes
    each = job.packed_bytes + with_gradients / (replicas if job.is_sharded else 1) + of_optimizer / replicas
    return math.ceil(job.layers / stages) * each + 2 * job.layer_bytes


def forward_seconds(job: RingJob, tokens: int, flops_per_second: float) -> float:
    """Of one layer's matrix products."""
    return 2 * tokens * job.active_weights / flops_per_second


def call_seconds(
    job: RingJob, stages: int, move: Move, hidden_bytes: float, trains: bool, link: Link, layer_seconds: float
) -> float:
    """Of the layers in one call of every rank, with the backward pass if it ``trains``."""
    seconds = wave_seconds(job, stages, move, hidden_bytes, link, layer_seconds)
    if trains:
        backward = layer_seconds * job.backward_over_forward
        seconds += wave_seconds(job, stages, move, hidden_bytes, link, backward, is_backward=True)
    return seconds


def wave_seconds(
    job: RingJob,
    stages: int,
    move: Move,
    hidden_bytes: float,
    link: Link,
    layer_seconds: float,
    is_backward: bool = False,
    upload_seconds: float = 0.0,
) -> float:
    """Of one pass of every rank's batch through all layers. ``layer_seconds`` is for that direction.

    ``upload_seconds`` is for a layer that comes from host memory. Each owner uploads its own, all at the same time.
    """
    shards = job.ranks // stages if job.is_sharded else 1
    host = HOST_SECONDS_PER_LAYER * (job.backward_over_forward if is_backward else 1)
    moved = [job.layer_bytes - job.packed_bytes]
    if is_backward and job.trained_bytes:
        moved.append(job.trained_bytes)
    among_replicas = sum(collective_seconds(size, shards, link) for size in moved)

    if move == "activations" and stages > 1:
        # The last batch starts stages - 1 rounds late. An owner brings its next layer while it serves all callers.
        one_round = max(layer_seconds + link.seconds(hidden_bytes), host + HOST_SECONDS_PER_HOP)
        return job.layers * max(one_round, among_replicas / stages, upload_seconds / stages) + (stages - 1) * one_round

    over_ring = sum(_broadcast_seconds(size / shards, stages, link) for size in moved)
    over_ring += job.packed_bytes / link.bytes_per_second * (stages > 1)
    host += HOST_SECONDS_PER_COLLECTIVE * len(moved) * ((stages > 1) + (shards > 1))
    return job.layers * max(layer_seconds, host, over_ring + among_replicas, upload_seconds / stages)


def update_seconds(job: RingJob, stages: int, link: Link) -> float:
    """Of the collectives that come once in a step."""
    seconds = 2 * collective_seconds(job.outer_gradient_bytes, job.ranks, link)
    if not job.is_sharded:
        own_layers = math.ceil(job.layers / stages)
        seconds += 2 * own_layers * collective_seconds(job.trained_bytes, job.ranks // stages, link)
    return seconds


def collective_seconds(size: float, ranks: int, link: Link) -> float:
    """Of an all-gather or a reduce-scatter, where ``size`` is the whole."""
    return size and (ranks - 1) * link.seconds(size / ranks)


def _broadcast_seconds(size: float, ranks: int, link: Link) -> float:
    """Or of a reduce. The pieces follow each other from rank to rank, and the root sends them all."""
    return 0.0 if ranks == 1 else (ranks - 1) * link.latency + size / link.bytes_per_second


def bytes_sent(job: RingJob, stages: int, move: Move, hidden_bytes: float, micro_batches: int) -> float:
    """By a rank in a training step, as a mean over the ranks. ``micro_batches`` counts those of one rank."""
    forward = wave_bytes(job, stages, move, hidden_bytes)
    backward = wave_bytes(job, stages, move, hidden_bytes, is_backward=True)
    at_step = 2 * job.outer_gradient_bytes * _to_others(job.ranks)
    if not job.is_sharded:
        at_step += 2 * job.layers / stages * job.trained_bytes * _to_others(job.ranks // stages)
    return micro_batches * (forward + backward) + at_step


def wave_bytes(job: RingJob, stages: int, move: Move, hidden_bytes: float, is_backward: bool = False) -> float:
    """Sent by a rank in one pass of every rank's batch through all layers, as a mean over the ranks."""
    shards = job.ranks // stages if job.is_sharded else 1
    of_layers = job.layers * (job.layer_bytes - job.packed_bytes + job.trained_bytes * is_backward)
    if move == "weights" or stages == 1:
        of_packed = job.layers * job.packed_bytes * _to_others(stages)
        return of_packed + of_layers * (_to_others(stages) / shards + _to_others(shards))
    # A batch also goes to the first owner and comes back from the last, unless that owner is its caller.
    hops = job.layers - 1 + 2 * _to_others(stages)
    return hops * hidden_bytes + of_layers / stages * _to_others(shards)


def zero3_bytes_sent(job: RingJob, micro_batches: int) -> float:
    """By a rank in a step of ZeRO-3 that gathers every weight in both passes, as it does for a large model."""
    weights = job.layers * job.layer_bytes + job.outer_bytes
    gradients = job.layers * job.trained_bytes + job.outer_gradient_bytes
    return micro_batches * (2 * weights + gradients) * _to_others(job.ranks)


def _to_others(ranks: int) -> float:
    return 1 - 1 / ranks
