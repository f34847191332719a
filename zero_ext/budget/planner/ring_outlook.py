"""The peak, the time and the traffic of a training step under the ring, with what it must keep in host memory."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from zero_ext.budget.planner import ring_costs
from zero_ext.budget.planner.costs import Choice, Device, StageCost, choices_of
from zero_ext.budget.planner.data_parallel import OnHost, Outlook, Script, host_update_seconds
from zero_ext.budget.planner.partition import ModelCost, Part, total_weights
from zero_ext.budget.planner.ring_costs import Move, RingJob
from zero_ext.budget.planner.search import USABLE, Job
from zero_ext.budget.planner.state import MASTER_BYTES, Training, Weights, state_bytes

SHARE_AT_REST = 0.75  # of the budget, what weights and gradients may take before a pass has been measured
SMALL_STATE = 0.05  # of the budget, as with adapters. Moving it to the host would only cost time.
_LAYERS_ON_THEIR_WAY = 2  # one computes while the next arrives


def ring_job(model: ModelCost, ranks: int, training: Training) -> RingJob:
    width = training.weight_bytes
    outer = _outer_weights(model)
    return RingJob(
        ranks=ranks,
        layers=len(model.layers),
        layer_bytes=fmean(part.weights.size(width) for part in model.layers),
        trained_bytes=fmean(part.weights.trainable * width for part in model.layers),
        layer_weights=fmean(part.all_weights for part in model.layers),
        active_weights=fmean(part.active_weights for part in model.layers),
        outer_bytes=outer.size(width),
        is_sharded=training.zero_stage == 3,
        trained_outer_bytes=outer.trainable * width,
        packed_bytes=fmean(part.weights.packed_bytes for part in model.layers),
        shards_gradients=training.zero_stage >= 2,
    )


def _outer_weights(model: ModelCost) -> Weights:
    return total_weights((model.embedding, model.head), model.tied)


class RingEstimate:
    """``job`` has a budget for each stage, and counts the micro-batches of one rank."""

    def __init__(self, script: Script, job: Job, move: Move, device: Device) -> None:
        self._script, self._job, self._move, self._device = script, job, move, device
        self._model, self._training = script.model, job.training
        self._stages = len(job.budgets)
        self._ranks = self._stages * job.training.replicas
        self._shards = job.training.replicas if job.training.zero_stage == 3 else 1
        self._gradient_shards = job.training.replicas if job.training.zero_stage >= 2 else 1
        self._ring = ring_job(script.model, self._ranks, job.training)

        dealt = (script.model.layers[stage :: self._stages] for stage in range(self._stages))
        self.own_layers = max(dealt, key=self._size_of)  # of the fullest rank
        self._own = total_weights(self.own_layers, Weights())
        self._outer = _outer_weights(script.model)
        self._updated = self._own.trainable / job.training.replicas + self._outer.trainable / self._ranks
        self._head = script.model.plain_head if script.reads_logits else script.model.head.block

        # With activations moving, an owner keeps those of every caller.
        computed = script.model.layers if move == "weights" else [*self.own_layers] * self._stages
        blocks = script.model.embedding.block, *(part.block for part in computed), self._head
        self._stage = StageCost(blocks, 0, 0, False)

    def outlook(self) -> Outlook:
        """With as little in host memory as the budget allows, or with all that can be there if nothing fits."""
        usable = self._job.budgets[0] * USABLE
        choices = choices_of(self._stage)
        for on_host in self._resorts(usable):
            if self._leaves_room_at_start(on_host, usable) and self._peak(on_host, choices.leanest()) <= usable:
                break
        room = usable - self._resident(on_host) - self._in_passes(on_host)
        chosen = choices.within(room, lambda one: one.memory.peak) or choices.leanest()
        peak = self._peak(on_host, chosen)
        on_host = on_host._replace(size=self._host_bytes(on_host, chosen))
        return Outlook(peak, peak <= usable, self._seconds(on_host, chosen), self._sent(on_host), chosen, on_host)

    def tokens_that_hide_uploads(self, on_host: OnHost) -> int:
        """In a micro-batch. From so many on, the forward pass takes longer than the streamed layers' uploads."""
        for_one_token = ring_costs.forward_seconds(self._ring, 1, self._device.flops)
        return math.ceil(self._upload_seconds(on_host) / (self._stages * for_one_token))

    def _resorts(self, usable: float) -> Iterator[OnHost]:
        """In the order in which the budget takes them."""
        if not self._training.offloads_optimizer:
            yield OnHost()
        if not self._device.has_host:
            return
        state = self._updated * state_bytes(self._training) + self._gradients(OnHost())
        moves_state = self._training.offloads_optimizer or state > usable * SMALL_STATE
        yield OnHost(has_optimizer=moves_state)
        every = len(self.own_layers)
        for streamed in range(every + 1) if self._shards == 1 else [every]:  # replicas gather their shards together
            yield OnHost(has_optimizer=moves_state, has_layers=True, streamed=streamed)
        yield OnHost(has_optimizer=moves_state, has_layers=True, streamed=every, has_outer_weights=True)

    def _leaves_room_at_start(self, on_host: OnHost, usable: float) -> bool:
        """Before any pass has been measured, the budget keeps a share free for activations."""
        if on_host.has_layers or not self._device.has_host:
            return True
        moments = self._updated * MASTER_BYTES * self._training.optimizer.state * (not on_host.has_optimizer)
        own = (self._resident(on_host) - moments) - self._script.has_reference_weights * self._weights(on_host)
        return own + self._gradients(on_host) <= usable * SHARE_AT_REST

    def _size_of(self, parts: Sequence[Part]) -> float:
        """That one holder has. Quantized weights are never sharded."""
        whole = sum(part.weights.size(self._training.weight_bytes) for part in parts)
        packed = sum(part.weights.packed_bytes for part in parts)
        return packed + (whole - packed) / self._shards

    def _streamed_bytes(self, on_host: OnHost) -> float:
        return self._size_of(self.own_layers) * on_host.streamed / len(self.own_layers)

    def _weights(self, on_host: OnHost) -> float:
        """Of one model, on the device."""
        layers = self._size_of(self.own_layers) - self._streamed_bytes(on_host)
        return layers + self._ring.outer_bytes * (not on_host.has_outer_weights)

    def _resident(self, on_host: OnHost) -> float:
        state = self._updated * state_bytes(self._training) * (not on_host.has_optimizer)
        return self._weights(on_host) * (1 + self._script.has_reference_weights) + state

    def _gradients(self, on_host: OnHost) -> float:
        """That stay on the device from one micro-batch to the next."""
        elements = self._own.trainable / self._gradient_shards * (not on_host.has_optimizer)
        elements += self._outer.trainable * (not on_host.has_outer_weights)
        return elements * self._training.gradient_bytes

    def _in_passes(self, on_host: OnHost) -> float:
        """Besides the resident bytes and the activations."""
        width = self._training.weight_bytes
        visits = self._move == "weights" and self._stages > 1
        is_brought = visits or self._shards > 1 or on_host.streamed > 0
        size = self._gradients(on_host)
        if is_brought:
            size += _LAYERS_ON_THEIR_WAY * max(part.weights.size(width) for part in self._model.layers)
        if is_brought or on_host.has_optimizer:  # a layer's gradient leaves behind the next one's backward pass
            size += _LAYERS_ON_THEIR_WAY * max(part.weights.trainable * width for part in self._model.layers)
        if on_host.has_outer_weights:
            size += max(part.weights.size(width) for part in (self._model.embedding, self._model.head))
        if self._stages > 1 and not visits:
            size += 3 * self._model.hidden
        return size

    def _peak(self, on_host: OnHost, chosen: Choice) -> float:
        at_step = self._gradients(on_host)
        if not on_host.has_optimizer:
            of_layer = max(part.weights.trainable for part in self.own_layers) / self._training.replicas
            unit = max(of_layer, self._outer.trainable / self._ranks) * MASTER_BYTES
            at_step += unit * (self._training.gradient_bytes < MASTER_BYTES)
        return self._resident(on_host) + max(self._in_passes(on_host) + chosen.memory.peak, at_step)

    def _host_bytes(self, on_host: OnHost, chosen: Choice) -> float:
        weights = self._size_of(self.own_layers) * on_host.has_layers
        weights += self._ring.outer_bytes * on_host.has_outer_weights
        size = weights * (1 + self._script.has_reference_weights)
        if on_host.has_optimizer:
            gradients = self._own.trainable / self._gradient_shards + self._outer.trainable * on_host.has_outer_weights
            size += self._updated * state_bytes(self._training) + gradients * self._training.gradient_bytes
        if chosen.is_offloaded:
            size += sum(self._stage.blocks[position].movable for position in chosen.recomputed)
        return size

    def _upload_seconds(self, on_host: OnHost) -> float:
        """For each of a rank's layers, as a mean."""
        return self._streamed_bytes(on_host) / len(self.own_layers) / self._device.host_bytes_per_second

    def _ring_with(self, on_host: OnHost) -> RingJob:
        return dataclasses.replace(self._ring, updates_on_host=on_host.has_optimizer)

    def _seconds(self, on_host: OnHost, chosen: Choice) -> float:
        ring = self._ring_with(on_host)
        ends = self._model.embedding.block, self._head
        forward_ends = sum(block.forward for block in ends)
        backward_ends = sum(block.backward for block in ends)
        computed = len(self._stage.blocks) - len(ends)

        def wave(seconds: float, is_backward: bool) -> float:
            route = ring, self._stages, self._move, self._model.hidden, self._job.link
            return ring_costs.wave_seconds(*route, seconds / computed, is_backward, self._upload_seconds(on_host))

        forward = wave(chosen.forward - forward_ends, False) + forward_ends
        backward = wave(chosen.backward - backward_ends, True) + backward_ends
        if on_host.has_outer_weights:  # nothing computes while these come, and their gradients go
            rate = self._device.host_bytes_per_second
            forward += self._ring.outer_bytes / rate
            backward += self._ring.outer_gradient_bytes / rate
        update = ring_costs.update_seconds(ring, self._stages, self._move, self._job.link)
        update += host_update_seconds(self._updated) * on_host.has_optimizer
        return self._job.num_micro_batches * (self._script.forward_passes * forward + backward) + update

    def _sent(self, on_host: OnHost) -> float:
        route = self._ring_with(on_host), self._stages, self._move, self._model.hidden
        count = self._job.num_micro_batches
        of_reference = (self._script.forward_passes - 1) * ring_costs.wave_bytes(*route)
        return ring_costs.bytes_sent(*route, count) + count * of_reference - self._not_sent_again()

    def _not_sent_again(self) -> float:
        """A pass begins with the layers that the last one ended with, and those are still there."""
        ring, count = self._ring, self._job.num_micro_batches
        if self._move == "weights" or self._stages == 1:
            return count * ring_costs.wave_bytes(ring, self._stages, "weights", 0) / ring.layers
        of_gather = (ring.layer_bytes - ring.packed_bytes) * (1 - 1 / self._shards)
        return (2 * count - 1) * min(_LAYERS_ON_THEIR_WAY, ring.layers // self._stages) * of_gather
