"""Estimates for scripts in which every rank calls the whole model: under the ring, and under stock ZeRO-3."""

from typing import NamedTuple

from zero_ext.budget.planner.costs import Choice, StageCost, choice, choices_of
from zero_ext.budget.planner.partition import ModelCost, total_weights
from zero_ext.budget.planner.search import USABLE, Job
from zero_ext.budget.planner.state import Weights, footprint, traffic
from zero_ext.plan.ring import RingPlacement, owners_of
from zero_ext.plan.simulator import simulate_wave

# ZeRO-3 keeps what it will use again within a billion elements. So half as many stay for the backward pass.
_KEPT_BY_ZERO_3 = 500_000_000


class Outlook(NamedTuple):
    """Of the worst rank, for one step."""

    peak: float
    fits: bool
    seconds: float
    sent: float  # bytes
    choice: Choice


class Script(NamedTuple):
    model: ModelCost
    reads_logits: bool  # its loss needs them whole, and calls a reference model
    has_reference_weights: bool  # the reference is a second model, and not the first with its adapters off


def under_ring(script: Script, job: Job) -> Outlook:
    """``job`` has a budget for each rank of one ring, and counts the micro-batches of one rank."""
    model, ranks, training = script.model, len(job.budgets), job.training
    mine, outer = model.layers[::ranks], total_weights((model.embedding, model.head), model.tied)
    layers, width = total_weights(mine, Weights()), training.weight_bytes
    held = layers.plus(Weights(outer.trainable // ranks, largest=outer.largest // ranks))
    if training.replicas == 1 and training.zero_stage:  # as the ring sets up its core
        training = training._replace(zero_stage=int(width < 4 or training.offloads_optimizer))
    state = footprint(held, training, "step")
    # Without ZeRO, the optimizer's slices are views of the whole outer weights.
    resident = state.resident + _bytes(outer, width) - outer.trainable // ranks * width * (not training.zero_stage)
    resident += script.has_reference_weights * _bytes(layers.plus(outer), width)
    gradients = (layers.trainable + outer.trainable) * training.gradient_bytes
    fixed, usable = resident + gradients + 3 * model.hidden, job.budgets[0] * USABLE

    # An owner holds the activations of every rank's micro-batch.
    head = model.plain_head if script.reads_logits else model.head.block
    served = (part.block for part in mine for _ in range(ranks))
    choices = choices_of(StageCost((model.embedding.block, *served, head), 0, 0, False))
    chosen = choices.within(usable - fixed, lambda one: one.memory.peak) or choices.leanest()
    peak = max(fixed + chosen.memory.peak, resident + max(state.at_step, gradients + held.largest * width))

    owners, transfer = owners_of([1] * len(model.layers), ranks), job.link.seconds(model.hidden)
    ends = model.embedding.block.forward + head.forward, model.embedding.block.backward + head.backward
    each = [(total - end) / (len(mine) * ranks) for total, end in zip(chosen[1:3], ends, strict=True)]
    forward, backward = (
        simulate_wave(RingPlacement(ranks, order), seconds, transfer)
        for order, seconds in zip((owners, owners[::-1]), each, strict=True)
    )
    calls, count = 1 + script.reads_logits, job.num_micro_batches
    in_waves = count * (calls * forward.transfers + backward.transfers) / ranks * model.hidden
    at_step = 2 * outer.trainable * width * (1 - 1 / ranks) + traffic(held, training, "step").per_step
    seconds = count * (calls * (forward.time + ends[0]) + backward.time + ends[1]) + job.link.seconds(at_step)
    return Outlook(peak, peak <= usable, seconds, in_waves + at_step, chosen)


def under_zero_3(script: Script, job: Job) -> Outlook:
    """With gradient checkpointing if it needs that. Its collectives are taken to overlap perfectly with computing."""
    model, training, usable = script.model, job.training._replace(zero_stage=3), job.budgets[0] * USABLE
    whole = total_weights((model.embedding, *model.layers, model.head), model.tied)
    ranks, width, size = training.replicas, training.weight_bytes, _bytes(whole, training.weight_bytes)
    # Given a floating-point storage type, quantized weights are sharded too, but each rank first loads them whole.
    state = footprint(whole._replace(frozen_bytes=size - whole.trainable * width, packed_bytes=0), training, None)
    resident, at_start = state.resident + script.has_reference_weights * size / ranks, size * bool(whole.packed_bytes)
    kept = min(size, _KEPT_BY_ZERO_3 * (width if not whole.packed_bytes else 1))
    gathered = min(size, kept + whole.unit_bytes)

    stage = StageCost((model.embedding.block, *(part.block for part in model.layers), model.plain_head), 0, 0, False)
    for recomputed in (), range(1, 1 + len(model.layers)):
        chosen = choice(stage, frozenset(recomputed))
        if (peak := max(resident + max(gathered + chosen.memory.peak, state.at_step), at_start)) <= usable:
            break
    calls, share = 1 + script.reads_logits, 1 - 1 / ranks
    forward, backward = size * share, (size - kept + whole.trainable * width) * share
    seconds = calls * max(chosen.forward, job.link.seconds(forward)) + max(chosen.backward, job.link.seconds(backward))
    count = job.num_micro_batches
    return Outlook(peak, peak <= usable, count * seconds, count * (calls * forward + backward), chosen)


def _bytes(weights: Weights, width: int) -> int:
    return weights.trainable * width + weights.frozen_bytes + weights.packed_bytes
