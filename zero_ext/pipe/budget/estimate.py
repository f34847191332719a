"""A transformer's costs, traced from the shapes of its weights. It reads no values, so meta weights do."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from zero_ext.pipe.budget.planner.costs import Block, Link
from zero_ext.pipe.budget.planner.partition import ModelCost, Part
from zero_ext.pipe.budget.setting import weights_of
from zero_ext.pipe.chunked_loss.kernel import rows_per_tile

_FP32 = 4


class Architecture(NamedTuple):
    """A number that is not known is 0."""

    whole: nn.Module
    layers: Sequence[nn.Module]
    head: nn.Module | None
    width: int
    attention_heads: int
    head_width: int
    longest_row: int
    active_experts: float  # the share of a layer's experts that a token passes through
    keeps_attention_scores: bool


class Batch(NamedTuple):
    """One micro-batch."""

    tokens: int
    length: int  # of its sequences
    targets: float = 1.0  # the share of its tokens that carry a loss


class Device(NamedTuple):
    """Nominal rates. They are fixed so that a job gets the same partition every time."""

    flops: float
    bytes_per_second: float
    link: Link


CPU, GPU = Device(6e10, 8e9, Link(1.25e9, 1e-4)), Device(3e14, 1.5e12, Link(12.5e9, 2e-5))


class Precision(NamedTuple):
    weight_bytes: int
    activation_bytes: int


def estimate(architecture: Architecture, batch: Batch, precision: Precision, device: Device) -> ModelCost:
    tracer, model, layers = _Tracer(architecture, batch, precision, device), architecture.whole, architecture.layers
    head = [] if architecture.head is None else list(architecture.head.parameters())
    embedded = {p for module in model.modules() if isinstance(module, nn.Embedding) for p in module.parameters()}
    tied = [parameter for parameter in head if parameter in embedded]
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    elsewhere = {*head, *in_layers}.difference(tied)
    front = [parameter for parameter in model.parameters() if parameter not in elsewhere]

    # The final norm is among these too, but it comes after the layers and gives them no backward pass.
    before_layers = {*itertools.takewhile(lambda parameter: parameter not in in_layers, model.parameters()), *embedded}
    parts, trains = [], any(parameter.requires_grad for parameter in front if parameter in before_layers)
    for layer in layers:
        trains = trains or any(parameter.requires_grad for parameter in layer.parameters())
        parts.append(tracer.layer(layer, trains))
    tied_weights = weights_of(tied, precision.weight_bytes)
    return ModelCost(tracer.embedding(front, embedded), tuple(parts), tracer.head(head), tied_weights, tracer.hidden)


class _Product(NamedTuple):
    """A matrix that a token passes through ``times`` times, on average."""

    inputs: int
    outputs: int
    times: float
    trains: bool
    is_adapter: bool


class _Tracer:
    def __init__(self, model: Architecture, batch: Batch, precision: Precision, device: Device) -> None:
        self._model, self._batch, self._precision, self._device = model, batch, precision, device
        self._width = model.width
        self._column = batch.tokens * precision.activation_bytes  # the bytes of one feature, for all tokens
        self.hidden = batch.tokens * self._width * precision.weight_bytes

    def layer(self, layer: nn.Module, has_backward: bool) -> Part:
        products, tokens = list(self._products(layer)), self._batch.tokens
        flops = [2 * tokens * product.inputs * product.outputs * product.times for product in products]
        trained = [product for product in products if product.trains]
        heads = self._model.attention_heads
        # Causal attention does half of its two products.
        attention = 2 * tokens * self._batch.length * (heads * self._model.head_width or self._width) * bool(heads)

        # A product keeps its input if it trains, and the step after it keeps about as much as its output.
        features = sum((p.inputs * p.trains + p.outputs * (not p.is_adapter)) * p.times for p in products)
        norms = sum("norm" in type(child).__name__.lower() for child in layer.children())
        saved = self._column * features + norms * self._width * (tokens * _FP32 + self._column)
        if self._model.keeps_attention_scores:
            saved += heads * self._batch.length * (tokens * _FP32 + self._column * (self._column < tokens * _FP32))
        if self._precision.activation_bytes < self._precision.weight_bytes:  # autocast's copies of the weights
            saved += sum(p.inputs * p.outputs for p in products) * self._precision.activation_bytes

        weights = weights_of(layer.parameters(), self._precision.weight_bytes)
        widest = max((max(p.inputs, p.outputs) * p.times for p in products), default=self._width)
        scratch = 2 * self._column * widest + weights.largest * self._precision.weight_bytes + self.hidden
        block = Block(
            forward=self._seconds(sum(flops) + attention, 2 * saved),
            input_backward=self._seconds(sum(flops) + 2.5 * attention, 3 * saved) * has_backward,
            weight_backward=self._seconds(sum(f for f, p in zip(flops, products, strict=True) if p.trains), 0),
            input=self.hidden * has_backward,
            saved=saved * has_backward,
            peak=saved * has_backward + scratch,
            deferred=self._column * sum((p.inputs + p.outputs) * p.times for p in trained),
            gradients=weights.trainable * self._precision.weight_bytes,
            may_keep=not any(getattr(part, "gradient_checkpointing", False) is True for part in layer.modules()),
            may_recompute=True,
        )
        return Part(block, weights)

    def embedding(self, parameters: list[nn.Parameter], tables: Collection[nn.Parameter]) -> Part:
        """Everything that is neither a layer nor the head. A table's gradient is dense, and is made anew each time."""
        weights = weights_of(parameters, self._precision.weight_bytes)
        matrices = [p for p in parameters if p.dim() > 1 and p not in tables]
        flops, gradients = 2 * self._batch.tokens * sum(p.numel() for p in matrices), weights.trainable
        gradients *= self._precision.weight_bytes
        backward = self._seconds(2 * flops * any(p.requires_grad for p in matrices), 3 * gradients)
        peak = weights.largest * self._precision.weight_bytes + 2 * self.hidden
        return Part(Block(self._seconds(flops, self.hidden), 0, backward, peak=peak, gradients=gradients), weights)

    def head(self, parameters: list[nn.Parameter]) -> Part:
        """The final norm, the head and the chunked loss."""
        weights, (tokens, _, targets) = weights_of(parameters, self._precision.weight_bytes), self._batch
        classes, trains = max((len(p) for p in parameters if p.dim() == 2), default=0), bool(weights.trainable)
        is_narrow = self._precision.activation_bytes < _FP32
        gradients = weights.trainable * self._precision.weight_bytes
        products = 2 + trains + (trains and is_narrow)
        seconds = self._seconds(
            products * 2 * tokens * targets * classes * self._width, 4 * tokens * targets * classes * _FP32
        )
        saved = self._width * (2 * tokens * _FP32 + 2 * self._column) + gradients * (not is_narrow)
        tile = rows_per_tile(tokens, self._width) * classes * _FP32 * (2 if is_narrow else 1)
        peak = saved + gradients * is_narrow + tile + 2 * self.hidden
        return Part(Block(seconds / 2, seconds / 2, saved=saved, peak=peak, gradients=gradients), weights)

    def _products(self, layer: nn.Module) -> Iterator[_Product]:
        for name, module in layer.named_modules():
            is_routed = "experts" in name.split(".")
            for parameter in module.parameters(recurse=False) if not isinstance(module, nn.Embedding) else ():
                if parameter.dim() < 2:
                    continue
                # A quantized weight is packed into another shape.
                outputs, inputs = parameter.shape[-2:] if parameter.dim() == 2 or is_routed else _as_matrix(parameter)
                if isinstance(module, nn.Linear):
                    outputs, inputs = module.out_features, module.in_features
                copies = len(parameter) if is_routed and parameter.dim() > 2 else 1
                times = copies * (self._model.active_experts or 1.0 if is_routed else 1.0)
                yield _Product(inputs, outputs, times, parameter.requires_grad, "lora_" in name)

    def _seconds(self, flops: float, moved: float) -> float:
        return flops / self._device.flops + moved / self._device.bytes_per_second


def _as_matrix(kernel: torch.Tensor) -> tuple[int, int]:
    return len(kernel), kernel.numel() // max(len(kernel), 1)
