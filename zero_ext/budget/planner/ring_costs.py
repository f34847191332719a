"""The seconds and the bytes of a ring, for both ways of moving: the batch to the weights, or the weights to the batch.

Layer n belongs to stage n modulo the stages. The ranks of the job that have the same stage are its *replicas*.
"""

import math
from dataclasses import dataclass
from statistics import geometric_mean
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
_OTHER_LENGTHS = 0.5, 1, 2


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
    shards_gradients: bool = False  # as under ZeRO-2. ``is_sharded`` implies it.
    updates_on_host: bool = False

    @property
    def reduces_layers_in_each_pass(self) -> bool:
        """Over their replicas. Otherwise that waits for the step."""
        return self.is_sharded or self.shards_gradients or self.updates_on_host

    def reduces_outer_in_each_pass(self, move: Move) -> bool:
        return self.updates_on_host or (move == "weights" and self.reduces_layers_in_each_pass)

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
    """The quickest ring for training among those that are lean, and of about equally quick ones the largest.

    The rows' length is only a guess, so shorter and longer ones count too.
    """
    candidates = lean_stage_counts(job)
    if job.ranks <= _FEW_RANKS:
        return candidates[-1]  # it idles little and sends the least, and no measured time can change the answer

    def seconds(stages: int, factor: float) -> float:
        count = math.ceil(tokens * factor)
        layer_seconds = forward_seconds(job, count, flops_per_second)
        move = quicker_move(job, stages, hidden_bytes * factor, count, True, link, layer_seconds)
        in_call = call_seconds(job, stages, move, hidden_bytes * factor, True, link, layer_seconds)
        return in_call + update_seconds(job, stages, move, link)

    times = {stages: geometric_mean(seconds(stages, factor) for factor in _OTHER_LENGTHS) for stages in candidates}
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
    host = HOST_SECONDS_PER_LAYER * (job.backward_over_forward if is_backward else 1)
    moved = _moved(job, stages, is_backward)
    among_replicas = sum(collective_seconds(size, shards, link) for size, shards in moved)
    of_outer = collective_seconds(_outer_in_pass(job, move, is_backward), job.ranks, link) / job.layers

    if move == "activations" and stages > 1:
        # The last batch starts stages - 1 rounds late. An owner brings its next layer while it serves all callers.
        one_round = max(layer_seconds + link.seconds(hidden_bytes), host + HOST_SECONDS_PER_HOP)
        beside = max(among_replicas / stages + of_outer, upload_seconds / stages)
        return job.layers * max(one_round, beside) + (stages - 1) * one_round

    over_ring = sum(_broadcast_seconds(size / shards, stages, link) for size, shards in moved)
    over_ring += job.packed_bytes / link.bytes_per_second * (stages > 1)
    host += HOST_SECONDS_PER_COLLECTIVE * sum((stages > 1) + (shards > 1) for _, shards in moved)
    return job.layers * max(layer_seconds, host, over_ring + among_replicas + of_outer, upload_seconds / stages)


def _moved(job: RingJob, stages: int, is_backward: bool) -> list[tuple[float, int]]:
    """A layer's weights and its gradient in one pass, each with the number of shards that replicas cut it into."""
    replicas = job.ranks // stages
    moved = [(job.layer_bytes - job.packed_bytes, replicas if job.is_sharded else 1)]
    if is_backward and job.trained_bytes:
        moved.append((job.trained_bytes, replicas if job.reduces_layers_in_each_pass else 1))
    return moved


def _outer_in_pass(job: RingJob, move: Move, is_backward: bool) -> float:
    return job.outer_gradient_bytes if is_backward and job.reduces_outer_in_each_pass(move) else 0.0


def _collectives_at_step(job: RingJob, move: Move) -> tuple[int, int]:
    """For the outer weights and for a layer: a reduction unless the passes have done it, and a gather of the update."""
    of_outer = 2 - job.reduces_outer_in_each_pass(move)
    return of_outer, 2 - job.reduces_layers_in_each_pass - job.is_sharded


def update_seconds(job: RingJob, stages: int, move: Move, link: Link) -> float:
    """Of the collectives that come once in a step."""
    of_outer, of_layer = _collectives_at_step(job, move)
    seconds = of_outer * collective_seconds(job.outer_gradient_bytes, job.ranks, link)
    own_layers = math.ceil(job.layers / stages)
    return seconds + of_layer * own_layers * collective_seconds(job.trained_bytes, job.ranks // stages, link)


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
    of_outer, of_layer = _collectives_at_step(job, move)
    at_step = of_outer * job.outer_gradient_bytes * _to_others(job.ranks)
    at_step += of_layer * job.layers / stages * job.trained_bytes * _to_others(job.ranks // stages)
    return micro_batches * (forward + backward) + at_step


def wave_bytes(job: RingJob, stages: int, move: Move, hidden_bytes: float, is_backward: bool = False) -> float:
    """Sent by a rank in one pass of every rank's batch through all layers, as a mean over the ranks."""
    moved = _moved(job, stages, is_backward)
    among_replicas = job.layers * sum(size * _to_others(shards) for size, shards in moved)
    of_outer = _outer_in_pass(job, move, is_backward) * _to_others(job.ranks)
    if move == "weights" or stages == 1:
        over_ring = job.layers * (job.packed_bytes + sum(size / shards for size, shards in moved))
        return over_ring * _to_others(stages) + among_replicas + of_outer
    # A batch also goes to the first owner and comes back from the last, unless that owner is its caller.
    hops = job.layers - 1 + 2 * _to_others(stages)
    return hops * hidden_bytes + among_replicas / stages + of_outer


def zero3_bytes_sent(job: RingJob, micro_batches: int) -> float:
    """By a rank in a step of ZeRO-3 that gathers every weight in both passes, as it does for a large model."""
    weights = job.layers * job.layer_bytes + job.outer_bytes
    gradients = job.layers * job.trained_bytes + job.outer_gradient_bytes
    return micro_batches * (2 * weights + gradients) * _to_others(job.ranks)


def _to_others(ranks: int) -> float:
    return 1 - 1 / ranks
