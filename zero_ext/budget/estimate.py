"""A transformer's costs, traced from the shapes of its weights. It reads no values, so meta weights do."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from zero_ext.budget.measuring import weights_of
from zero_ext.budget.planner.costs import Block, Device
from zero_ext.budget.planner.partition import ModelCost, Part
from zero_ext.budget.planner.state import Weights
from zero_ext.budget.tiling import logit_rows_per_tile, tokens_per_tile
from zero_ext.expert_stacks import PIECE_ELEMENTS, PackedExperts

_FP32 = 4
_MLP = re.compile("mlp|moe|ffn|feed_?forward", re.IGNORECASE)
_PACKED_BYTES = {4: 0.516, 8: 1.001}  # for each weight, with its scales. Those of 4 bits are quantized too.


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


class BatchShape(NamedTuple):
    """One micro-batch."""

    tokens: int
    length: int  # of its sequences
    targets: float = 1.0  # the share of its tokens that carry a loss


class Precision(NamedTuple):
    weight_bytes: int
    activation_bytes: int
    bits: int | None = None  # count the layers' frozen linear weights as if they were quantized


def estimate(architecture: Architecture, batch: BatchShape, precision: Precision, device: Device) -> ModelCost:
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
    traced: dict[object, Part] = {}
    for layer in layers:
        trains = trains or any(parameter.requires_grad for parameter in layer.parameters())
        shapes = ((name, weight.shape, weight.requires_grad) for name, weight in layer.named_parameters())
        kind = trains, _is_checkpointed(layer), *shapes
        parts.append(traced.get(kind) or traced.setdefault(kind, tracer.layer(layer, trains)))
    tied_weights = weights_of(tied, precision.weight_bytes)
    chunked, plain = tracer.head(head)
    return ModelCost(tracer.embedding(front, embedded), tuple(parts), chunked, tied_weights, tracer.hidden, plain)


class _Product(NamedTuple):
    """A matrix that a token passes through ``times`` times, on average."""

    inputs: int
    outputs: int
    times: float
    trains: bool
    part: str  # the child of the layer that it is in, such as its attention or its MLP
    is_adapter: bool
    keeps_input: bool  # for its own gradient or for an adapter's
    is_routed: bool = False  # it belongs to experts
    copies: int = 1  # in a stack of experts

    @property
    def elements(self) -> int:
        return self.inputs * self.outputs * self.copies


class _Tracer:
    def __init__(self, model: Architecture, batch: BatchShape, precision: Precision, device: Device) -> None:
        self._model, self._batch, self._precision, self._device = model, batch, precision, device
        self._width = model.width
        self._column = batch.tokens * precision.activation_bytes  # the bytes of one feature, for all tokens
        self.hidden = batch.tokens * self._width * precision.weight_bytes

    def layer(self, layer: nn.Module, has_backward: bool) -> Part:
        products, tokens, precision = list(self._products(layer)), self._batch.tokens, self._precision
        flops = [2 * tokens * product.inputs * product.outputs * product.times for product in products]
        trained = [product for product in products if product.trains]
        heads = self._model.attention_heads
        # Causal attention does half of its two products.
        attention = 2 * tokens * self._batch.length * (heads * self._model.head_width or self._width) * bool(heads)

        in_mlp = [product for product in products if not _is_attention(product.part)]
        routed = [product for product in in_mlp if product.is_routed]
        dense = [product for product in in_mlp if not product.is_routed]
        of_mlp = self._column * (self._saved_features(dense) + self._saved_by_experts(routed))
        of_attention = self._column * self._saved_features([each for each in products if _is_attention(each.part)])
        if self._model.keeps_attention_scores:
            of_attention += (
                heads * self._batch.length * (tokens * _FP32 + self._column * (self._column < tokens * _FP32))
            )
        norms = [child for child in layer.children() if "norm" in type(child).__name__.lower()]
        saved = of_mlp + of_attention + sum(map(self._saved_by_norm, norms))
        if precision.activation_bytes < precision.weight_bytes:  # autocast's copies of the weights
            saved += sum(p.elements for p in products) * precision.activation_bytes

        weights = self._weights_of(layer)
        widest = max((max(p.inputs, p.outputs) * p.times for p in products), default=self._width)
        # The gradient of one matrix or, of a quantized one, the matrix itself.
        dequantized = max(map(_unpacked_at_once, products), default=0) * bool(weights.packed_bytes)
        of_experts = sum(p.elements for p in routed) * precision.weight_bytes  # read for few tokens each
        matrix = max(weights.largest, dequantized) * precision.weight_bytes
        block = Block(
            forward=self._device.seconds(sum(flops) + attention, 2 * saved + of_experts),
            input_backward=self._device.seconds(sum(flops) + 2.5 * attention, 3 * saved + of_experts) * has_backward,
            weight_backward=self._device.seconds(sum(f for f, p in zip(flops, products, strict=True) if p.trains), 0),
            input=self.hidden * has_backward,
            saved=saved * has_backward,
            peak=saved * has_backward + 2 * self._column * widest + matrix + self.hidden,
            deferred=self._column * sum((p.inputs + p.outputs) * p.times for p in trained),
            gradients=weights.trainable * precision.weight_bytes,
            movable=self.hidden * (has_backward and self._device.has_host),
            may_keep=not _is_checkpointed(layer),
            may_recompute=True,
        )
        can_tile = in_mlp and all(_MLP.search(product.part) for product in in_mlp)
        if has_backward and can_tile and (share := tokens_per_tile(tokens, self._width) / tokens) < 1:
            kept = of_attention + (len(norms) + 1) * self.hidden
            # The tiles' gradients of all the MLP's weights add up beside the step's.
            of_weights = matrix + sum(p.elements for p in in_mlp if p.trains) * precision.weight_bytes
            in_tile = share * (of_mlp + 2 * self._column * widest) + of_weights
            again = self._device.seconds(
                sum(f for f, p in zip(flops, products, strict=True) if p in in_mlp) * 2 / 3, of_mlp
            )
            tiled = block._replace(
                input_backward=block.input_backward + again,
                saved=kept,
                peak=kept + max(in_tile + 2 * self.hidden, 4 * self.hidden),
                deferred=self._column * sum(p.inputs + p.outputs for p in trained if p not in in_mlp),
            )
            block = block._replace(tiled=tiled)
        return Part(block, weights, sum(p.elements for p in products), sum(flops) / (2 * tokens))

    def _saved_by_experts(self, products: list[_Product]) -> float:
        """For each token, however it is routed, since no expert drops one. Each gets a copy, and returns a result."""
        full = [product for product in products if not product.is_adapter]
        if not full:
            return 0
        chosen = sum(p.times for p in full if p.inputs != p.outputs == self._width) or full[-1].times
        keeps_inputs = any(product.trains for product in products)
        inner = self._saved_features([p._replace(keeps_input=keeps_inputs) for p in full])
        return inner + self._width * (chosen + keeps_inputs * (chosen - 1))

    def _saved_features(self, products: list[_Product]) -> float:
        """For each token, in the attention or the MLP. Each opens with some products, and closes with one."""
        full = [product for product in products if not product.is_adapter]
        closing = [p for p in full if p is full[-1] or p.inputs != p.outputs == self._width]
        opening = [p for p in full if not any(p is other for other in closing)]
        inner, last = sum(p.outputs * p.times for p in opening), sum(p.inputs * p.times for p in closing)
        is_attention, is_gated = any(_is_attention(p.part) for p in full), inner >= 2 * last
        kept = last if is_attention else last * is_gated + sum(p.inputs * p.times for p in closing if p.keeps_input)
        return inner + kept + self._width * any(p.keeps_input for p in opening)

    def _saved_by_norm(self, norm: nn.Module) -> float:
        """Its input in fp32, and for the gradient of its scale, its output before that scale."""
        trains = any(weight.requires_grad for weight in norm.parameters()) and not isinstance(norm, nn.LayerNorm)
        return self._width * (self._batch.tokens * _FP32 + self._column * trains)

    def _weights_of(self, layer: nn.Module) -> Weights:
        bits = self._precision.bits
        linears: Iterator[Any] = filter(_is_linear, layer.modules())
        packed = {part.weight for part in linears if bits and not part.weight.requires_grad}
        stacks = (module.get_parameter(name) for module, name in expert_stacks_of(layer))
        packed |= {stack for stack in stacks if bits == 4 and not stack.requires_grad}
        weights = weights_of((p for p in layer.parameters() if p not in packed), self._precision.weight_bytes)
        return weights.plus(Weights(packed_bytes=int(sum(p.numel() for p in packed) * _PACKED_BYTES.get(bits or 0, 0))))

    def embedding(self, parameters: list[nn.Parameter], tables: Collection[nn.Parameter]) -> Part:
        """Everything that is neither a layer nor the head. A table's gradient is dense, and is made anew each time."""
        weights = weights_of(parameters, self._precision.weight_bytes)
        matrices = [p for p in parameters if p.dim() > 1 and p not in tables]
        flops, gradients = 2 * self._batch.tokens * sum(p.numel() for p in matrices), weights.trainable
        gradients *= self._precision.weight_bytes
        backward = self._device.seconds(2 * flops * any(p.requires_grad for p in matrices), 3 * gradients)
        peak = weights.largest * self._precision.weight_bytes + 2 * self.hidden
        rotary = 2 * self._batch.length * self._model.head_width * self._precision.weight_bytes
        saved = rotary + 3 * self._batch.tokens * torch.int64.itemsize  # with the ids, the labels and the positions
        forward = self._device.seconds(flops, self.hidden)
        return Part(Block(forward, 0, backward, saved=saved, peak=peak, gradients=gradients), weights)

    def head(self, parameters: list[nn.Parameter]) -> tuple[Part, Block]:
        """The final norm, the head and the chunked loss, and the same with the plain loss."""
        weights, (tokens, _, targets) = weights_of(parameters, self._precision.weight_bytes), self._batch
        classes, trains = max((len(p) for p in parameters if p.dim() == 2), default=0), bool(weights.trainable)
        is_narrow = self._precision.activation_bytes < _FP32
        gradients = weights.trainable * self._precision.weight_bytes
        products = 2 + trains + (trains and is_narrow)
        seconds = self._device.seconds(
            products * 2 * tokens * targets * classes * self._width, 4 * tokens * targets * classes * _FP32
        )
        saved = self._width * (2 * tokens * _FP32 + 2 * self._column) + gradients * (not is_narrow)
        tile = logit_rows_per_tile(tokens, self._width) * classes * _FP32 * (2 if is_narrow else 1)
        peak = saved + gradients * is_narrow + tile + 2 * self.hidden
        chunked = Block(seconds / 2, seconds / 2, saved=saved, peak=peak, gradients=gradients)
        # The plain loss keeps the log-probabilities, and its backward pass makes two gradients of their size.
        of_norm, logits = saved - gradients * (not is_narrow), tokens * classes * _FP32
        plain = chunked._replace(saved=of_norm + logits, peak=of_norm + max(3 * logits, logits + gradients))
        return Part(chunked, weights), plain

    def _products(self, layer: nn.Module) -> Iterator[_Product]:
        for name, module in layer.named_modules():
            is_routed = "experts" in name.split(".")
            for key, parameter in module.named_parameters(recurse=False):
                if parameter.dim() < 2 or key.endswith("bias") or isinstance(module, nn.Embedding):
                    continue
                # A quantized weight is packed into another shape.
                forms = module.forms if isinstance(module, PackedExperts) else {}
                shape = forms[key].shape if key in forms else parameter.shape
                outputs, inputs = shape[-2:] if len(shape) == 2 or is_routed else _as_matrix(parameter)
                if isinstance(module, nn.Linear):
                    outputs, inputs = module.out_features, module.in_features
                elif _is_linear(module) or getattr(module, "is_transposed", False):  # as in GPT-2 and gpt-oss
                    outputs, inputs = inputs, outputs
                copies = shape[0] if is_routed and len(shape) > 2 else 1
                times = copies * (self._model.active_experts or 1.0 if is_routed else 1.0)
                trains, part = parameter.requires_grad, name.partition(".")[0]
                keeps_input = trains or "base_layer" in name
                yield _Product(inputs, outputs, times, trains, part, "lora_" in name, keeps_input, is_routed, copies)


def expert_stacks_of(layer: nn.Module) -> list[tuple[nn.Module, str]]:
    """The weights that hold one matrix for each expert, by their modules and their names there."""
    modules = (module for path, module in layer.named_modules() if "experts" in path.split("."))
    return [(m, name) for m in modules for name, weight in m.named_parameters(recurse=False) if weight.dim() == 3]


def _unpacked_at_once(product: _Product) -> int:
    """Under the worst routing, which leaves no expert out of a piece."""
    return min(product.elements, max(PIECE_ELEMENTS, product.inputs * product.outputs))


def _is_checkpointed(layer: nn.Module) -> bool:
    return any(getattr(part, "gradient_checkpointing", False) is True for part in layer.modules())


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _is_attention(part: str) -> bool:
    return "att" in part.lower()


def _as_matrix(kernel: torch.Tensor) -> tuple[int, int]:
    return len(kernel), kernel.numel() // max(len(kernel), 1)
