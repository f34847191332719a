"""Estimates for scripts in which every rank calls the whole model: what they share, and those for stock ZeRO."""

from typing import NamedTuple

from zero_ext.budget.planner.costs import Choice, StageCost, choice
from zero_ext.budget.planner.partition import ModelCost, total_weights
from zero_ext.budget.planner.ring_costs import HOST_SECONDS_PER_LAYER, collective_seconds
from zero_ext.budget.planner.search import USABLE, Job
from zero_ext.budget.planner.state import MASTER_BYTES, Training, Weights, footprint

# ZeRO-3 keeps what it will use again within a billion elements. So half as many stay for the backward pass.
_KEPT_BY_ZERO_3 = 500_000_000
_HOST_UPDATES_PER_SECOND = 1e9  # weights that Adam updates in host memory, for each rank


class Script(NamedTuple):
    model: ModelCost
    reads_logits: bool  # its loss needs them whole, and calls a reference model
    has_reference_weights: bool  # the reference is a second model, and not the first with its adapters off

    @property
    def forward_passes(self) -> int:
        return 1 + self.reads_logits


class OnHost(NamedTuple):
    """What the fullest rank keeps in host memory."""

    size: float = 0.0  # bytes
    has_optimizer: bool = False
    has_layers: bool = False
    streamed: int = 0  # layers, for which the device has no room to keep a copy
    has_outer_weights: bool = False


class Outlook(NamedTuple):
    """For one step. The peak is the fullest rank's."""

    peak: float
    fits: bool
    seconds: float
    sent: float  # bytes
    choice: Choice
    on_host: OnHost = OnHost()


def host_update_seconds(weights: float) -> float:
    return weights / _HOST_UPDATES_PER_SECOND


def offloaded_bytes(weights: float, training: Training) -> float:
    """With DeepSpeed's own offload, which keeps a master weight, its gradient and the state, all in fp32."""
    return weights * MASTER_BYTES * (2 + training.optimizer.state)


def under_stock_zero(script: Script, job: Job) -> Outlook:
    """ZeRO-2 or ZeRO-3, with gradient checkpointing if it needs that. Collectives overlap perfectly with computing."""
    model, training = script.model, job.training
    whole = total_weights((model.embedding, *model.layers, model.head), model.tied)
    size = whole.size(training.weight_bytes)
    gradients = whole.trainable * training.weight_bytes
    is_sharded = training.zero_stage == 3
    kept = min(size, _KEPT_BY_ZERO_3 * (1 if whole.packed_bytes else training.weight_bytes))
    resident, in_passes, at_least = (
        _state_under_zero_3(whole, training, kept) if is_sharded else _state(whole, training)
    )
    reference = script.has_reference_weights * size / (training.replicas if is_sharded else 1)

    usable = job.budgets[0] * USABLE
    stage = StageCost((model.embedding.block, *(part.block for part in model.layers), model.plain_head), 0, 0, False)
    for recomputed in (), range(1, 1 + len(model.layers)):
        chosen = choice(stage, frozenset(recomputed))
        peak = reference + max(resident + in_passes + chosen.memory.peak, at_least)
        if peak <= usable:
            break

    def seconds(computing: float, moved: float) -> float:
        launching = len(model.layers) * HOST_SECONDS_PER_LAYER * computing / chosen.forward
        return max(computing, launching, collective_seconds(moved, training.replicas, job.link))

    forward, backward, at_step = (size, size - kept + gradients, 0) if is_sharded else (0, gradients, gradients)
    in_pass = script.forward_passes * seconds(chosen.forward, forward) + seconds(chosen.backward, backward)
    in_step = job.num_micro_batches * in_pass + collective_seconds(at_step, training.replicas, job.link)
    sent = job.num_micro_batches * (script.forward_passes * forward + backward) + at_step
    on_host = OnHost()
    if training.offloads_optimizer:
        updated = whole.trainable / training.replicas
        on_host = OnHost(offloaded_bytes(updated, training), has_optimizer=True)
        in_step += host_update_seconds(updated)
    return Outlook(peak, peak <= usable, in_step, sent * (1 - 1 / training.replicas), chosen, on_host)


def _state(whole: Weights, training: Training) -> tuple[float, float, float]:
    """The resident bytes, what a pass adds to them besides activations, and the peak outside the passes."""
    state = footprint(whole, training, None)
    own_gradients = whole.trainable / training.replicas * training.gradient_bytes * (not training.offloads_optimizer)
    bucket = training.bucket * training.buckets * training.weight_bytes
    return state.resident, own_gradients + bucket, max(state.resident + state.at_step, state.at_start)


def _state_under_zero_3(whole: Weights, training: Training, kept: float) -> tuple[float, float, float]:
    """Given a floating-point storage type, quantized weights are sharded too, but each rank first loads them whole."""
    size = whole.size(training.weight_bytes)
    sharded = whole._replace(frozen_bytes=whole.frozen_bytes + whole.packed_bytes, packed_bytes=0)
    state = footprint(sharded, training, None)
    at_start = size * bool(whole.packed_bytes)
    return state.resident, min(size, kept + whole.unit_bytes), max(state.resident + state.at_step, at_start)
