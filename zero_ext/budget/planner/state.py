"""The bytes of a rank's weights, gradients and optimizer state, as DeepSpeed's optimizers lay them out."""

from typing import NamedTuple

from zero_ext.budget.planner.costs import Link

MASTER_BYTES = 4  # bytes of a master weight
_DOUBLE = 8  # ZeRO takes the norm of each gradient in this width
_ALL_REDUCE_BUCKET = 500_000_000  # elements that DeepSpeed copies into one buffer, without ZeRO


class Weights(NamedTuple):
    trainable: int = 0  # elements
    frozen_bytes: int = 0
    largest: int = 0  # elements of the largest trainable tensor
    unit_bytes: int = 0  # of the largest group that ZeRO gathers and reduces together
    loose_bytes: int = 0  # of those in no such group
    at_rest: int = 0  # all bytes between steps but the optimizer's state, if they have been counted
    packed_bytes: int = 0  # of quantized weights, which are in none of the figures above but the last

    def size(self, width: int) -> int:
        """In bytes, where ``width`` is those of a trainable element."""
        return self.trainable * width + self.frozen_bytes + self.packed_bytes

    def plus(self, other: "Weights") -> "Weights":
        sums = Weights._make(mine + theirs for mine, theirs in zip(self, other, strict=True))
        return sums._replace(
            largest=max(self.largest, other.largest), unit_bytes=max(self.unit_bytes, other.unit_bytes)
        )


class OptimizerCost(NamedTuple):
    """In multiples of the weights that it updates. The defaults are those of a fused Adam."""

    state: float = 2.0
    temporaries: float = 0.0  # that its step makes for all weights at once
    temporaries_per_tensor: float = 0.0  # that it makes for one tensor at a time


class Training(NamedTuple):
    """The settings that decide the layout."""

    zero_stage: int = 0
    replicas: int = 1
    weight_bytes: int = 4
    gradient_bytes: int = 4  # in which gradients add up
    bf16: bool = False
    optimizer: OptimizerCost = OptimizerCost()
    bucket: int = 0  # elements of a reduction buffer of ZeRO's
    buckets: int = 1
    kept_whole: int = 0  # elements that ZeRO-3 may keep gathered between passes
    offloads_optimizer: bool = False  # to memory that the budget does not cover
    offloads_weights: bool = False
    on_host: bool = False  # the device is the CPU, so there is no other memory


class Footprint(NamedTuple):
    resident: float  # at all times
    in_passes: float  # on top of that, during any pass
    at_step: float  # on top of the resident bytes, while gradients are reduced and the optimizer runs
    keeps_gradients: bool  # a stage's whole gradients stay from its first backward pass to the end of the step
    piles_up_gradients: bool  # they stay at least to the end of each pass
    at_start: float = 0  # in all, while DeepSpeed builds its optimizer


def footprint(weights: Weights, training: Training, reduce: str | None) -> Footprint:
    wide_sums = training.gradient_bytes > training.weight_bytes
    if training.bf16 and (not training.zero_stage or (training.zero_stage == 1 and wide_sums)):
        found = _with_bf16_optimizer(weights, training)
    else:
        found = _with_zero(weights, training, reduce) if training.zero_stage else _without_zero(weights, training)
    found = found._replace(at_start=found.at_start and found.at_start + weights.packed_bytes)
    if not weights.at_rest:
        return found._replace(resident=found.resident + weights.packed_bytes)
    return found._replace(resident=weights.at_rest + _updated_bytes(weights, training) * training.optimizer.state)


def state_bytes(training: Training) -> float:
    """Of the master weight and the optimizer's state, for each weight that a rank updates."""
    return MASTER_BYTES * (training.optimizer.state + (training.weight_bytes < MASTER_BYTES))


def _updated_bytes(weights: Weights, training: Training) -> float:
    """Of the weights, or master weights, that this rank's optimizer works on."""
    if training.zero_stage or training.bf16:
        return weights.trainable / training.replicas * MASTER_BYTES * (not training.offloads_optimizer)
    return weights.trainable * max(training.weight_bytes, MASTER_BYTES)


def _without_zero(weights: Weights, training: Training) -> Footprint:
    width, whole = training.weight_bytes, weights.trainable * training.weight_bytes
    master = MASTER_BYTES if width < MASTER_BYTES else 0
    updated = _updated_bytes(weights, training)
    resident = weights.frozen_bytes + whole + weights.trainable * master + updated * training.optimizer.state
    update = weights.trainable * master + _temporaries(training, updated, weights.largest * (master or width))
    return Footprint(resident, 0, whole + max(update, _all_reduce_buffer(weights, training)), True, True)


def _with_bf16_optimizer(weights: Weights, training: Training) -> Footprint:
    shard = _updated_bytes(weights, training)
    resident = weights.frozen_bytes + weights.trainable * (training.weight_bytes + training.gradient_bytes)
    update = shard * (training.gradient_bytes < MASTER_BYTES) + _temporaries(training, shard, shard)
    at_step = max(update, _all_reduce_buffer(weights, training), weights.largest * MASTER_BYTES)
    return Footprint(resident + shard * (1 + training.optimizer.state), 0, at_step, False, True)


def _with_zero(weights: Weights, training: Training, reduce: str | None) -> Footprint:
    width, shard = training.weight_bytes, weights.trainable / training.replicas
    whole, bucket = weights.trainable * width, training.bucket * training.buckets * width
    all_weights, keeps = weights.frozen_bytes + whole, training.zero_stage == 1 or reduce == "step"
    master = _updated_bytes(weights, training)
    own_gradients = 0 if training.offloads_optimizer else shard * training.gradient_bytes
    resident, update = master * (1 + training.optimizer.state), master + _temporaries(training, master, master)
    # A bucket is copied before it is sent, and so is a tensor that is larger than a bucket.
    sending = min(max(bucket, weights.largest * width), whole)
    # What a pass holds of gradients that are reduced unit by unit.
    unreduced = 0 if keeps else weights.unit_bytes + weights.loose_bytes + sending

    if training.zero_stage < 3:
        norm = own_gradients + min(weights.largest, shard) * _DOUBLE
        flattened = 2 * own_gradients + master * (training.gradient_bytes < MASTER_BYTES)
        reduction = (whole if keeps else weights.loose_bytes) + own_gradients + bucket + sending
        in_passes = unreduced + own_gradients * (not keeps) + bucket * (reduce != "step")
        if training.offloads_optimizer:
            # The step's last gradients are measured on their way to the host. Under ZeRO-1, those are all of them.
            last = whole if training.zero_stage == 1 else weights.loose_bytes
            reduction = max(reduction, last + bucket + sending + norm)
            # Gradients that pass by the bucket stay on the device to the end of the pass, though the host has them.
            if not keeps and weights.largest > training.bucket:
                in_passes += min(whole, (shard + 2 * weights.largest) * width)
        # The weights are copied into one buffer, on the host, and this rank's shard is copied out of that.
        at_start = all_weights + (whole if training.on_host else shard * width)
        at_step = max(norm, flattened, reduction, update)
        return Footprint(resident + all_weights, in_passes, at_step, keeps, keeps, at_start)

    resident += all_weights / training.replicas * (not training.offloads_weights) + own_gradients + bucket
    in_use = training.kept_whole * width + weights.loose_bytes + 2 * weights.unit_bytes  # with the next unit
    gathered = all_weights if keeps else min(in_use, all_weights)
    flattened = master + own_gradients * (training.gradient_bytes < MASTER_BYTES)
    norm, reduction = weights.largest / training.replicas * _DOUBLE, (gathered + whole + sending) * keeps
    return Footprint(resident, gathered + unreduced, max(norm, flattened, reduction, update), keeps, keeps)


def _temporaries(training: Training, total: float, largest: float) -> float:
    return total * training.optimizer.temporaries + largest * training.optimizer.temporaries_per_tensor


def _all_reduce_buffer(weights: Weights, training: Training) -> float:
    elements = min(weights.trainable, _ALL_REDUCE_BUCKET + weights.largest)
    return elements * training.gradient_bytes * (training.replicas > 1)


class Traffic(NamedTuple):
    """Bytes that a rank sends to its replicas."""

    per_forward: float  # of one micro-batch through all its stages
    per_backward: float
    per_step: float

    def seconds(self, link: Link) -> "Traffic":
        return Traffic._make(size and link.seconds(size) for size in self)


def traffic(weights: Weights, training: Training, reduce: str | None) -> Traffic:
    share, trainable = 1 - 1 / training.replicas, weights.trainable * training.weight_bytes
    reduction, gather = trainable * share, (trainable + weights.frozen_bytes) * share
    if training.zero_stage < 2 or reduce == "step":
        return Traffic(0.0, 0.0, reduction + (gather if training.zero_stage == 3 else reduction))
    return Traffic(0.0, reduction, reduction) if training.zero_stage == 2 else Traffic(gather, gather + reduction, 0.0)
