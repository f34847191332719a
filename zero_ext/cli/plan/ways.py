"""The ways to run a model on the given ranks, and what each would cost."""

import argparse
import bisect
import functools
from collections.abc import Iterator
from typing import NamedTuple

from zero_ext.budget.estimate import BatchShape, Precision, estimate
from zero_ext.budget.planner import ring_costs
from zero_ext.budget.planner.costs import Choice, Link, nominal_device
from zero_ext.budget.planner.data_parallel import (
    OnHost,
    Outlook,
    Script,
    host_update_seconds,
    offloaded_bytes,
    under_stock_zero,
)
from zero_ext.budget.planner.layouts import Layout, Layouts
from zero_ext.budget.planner.partition import ModelCost, can_cut
from zero_ext.budget.planner.ring_costs import Move
from zero_ext.budget.planner.ring_outlook import RingEstimate, ring_job
from zero_ext.budget.planner.search import Job
from zero_ext.budget.planner.state import Training
from zero_ext.cli.plan.shapes import Shapes
from zero_ext.config.settings import PipelineSettings
from zero_ext.errors import ConfigError

POOLED, RING, STOCK = "pipeline", "ring", "stock"

_MICRO_BATCHES_PER_RANK = 4
_LARGEST_BUCKET = 50_000_000
# From 64 tokens to two million, in steps of 3 to 6%.
_LENGTHS = sorted({(16 + step) << power for power in range(2, 17) for step in range(17)})


class Way(NamedTuple):
    kind: str
    stages: int
    zero_stage: int
    move: Move = "activations"


class Answer(NamedTuple):
    way: Way
    tokens: int
    job: Job
    peak: float
    fits: bool
    seconds: float
    sent: float
    choices: list[Choice]
    on_host: OnHost = OnHost()
    layout: Layout | None = None  # of a pipeline
    ring: RingEstimate | None = None


class Planner:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.shapes = Shapes.of(args.model, args.lora, args.freeze_experts)
        if args.bits == 8 and self.shapes.has_expert_stacks:
            raise ConfigError("experts are quantized to 4 bits, and not to 8. Give --bits 4.")
        nominal = nominal_device(args.device)
        self.device = nominal._replace(
            flops=args.tflops * 1e12 if args.tflops else nominal.flops,
            link=Link(args.link, nominal.link.latency),
            host_bytes_per_second=args.host_link,
        )
        self._width = 4 if args.dtype == "fp32" else 2
        self._cost_at = functools.cache(self._estimate)

    def ways(self) -> list[Way]:
        args, layers = self.args, len(self.shapes.architecture.layers)
        depths = [args.stages] if args.stages else [n for n in range(1, args.ranks + 1) if not args.ranks % n]
        rings = [way for stages in depths if stages <= layers for way in self._rings_of(stages)]
        if args.reference and not rings:
            raise ConfigError(f"a ring of {args.stages} ranks needs as many layers, and the model has {layers}.")
        can_pool = [n for n in depths if not args.reference and (args.stages or can_cut(self._cost_at(_LENGTHS[0]), n))]
        pooled = [Way(POOLED, stages, self._zero_stage_of_pipeline(stages)) for stages in can_pool]
        return [*rings, *pooled, Way(STOCK, 1, 2), Way(STOCK, 1, 3)]

    def _rings_of(self, stages: int) -> Iterator[Way]:
        """Without replicas, the ZeRO stage changes no cost."""
        usual = [3] if stages == self.args.ranks else [3, 1]
        moves: list[Move] = ["activations", "weights"] if stages > 1 else ["weights"]
        for zero_stage in usual if self.args.zero is None else [self.args.zero]:
            yield from (Way(RING, stages, zero_stage, move) for move in moves)

    def _zero_stage_of_pipeline(self, stages: int) -> int:
        if self.args.zero is not None:
            return self.args.zero
        return int(stages < self.args.ranks or self.args.offload_optimizer)

    def automatic(self, zero_stage: int, tokens: int, stages: int | None = None) -> Way:
        """What ``"stages": "auto"`` and ``"move": "auto"`` come to on the assumed link."""
        cost, link, flops = self._cost_at(tokens), self.device.link, self.device.flops
        job = ring_job(cost, self.args.ranks, self._training(Way(RING, 1, zero_stage)))
        in_batch = tokens * self.args.micro_batch_size
        usual_hidden = cost.hidden / in_batch * ring_costs.USUAL_TOKENS
        stages = stages or ring_costs.choose_stages(job, link, flops, usual_hidden, ring_costs.USUAL_TOKENS)
        seconds = sum(part.block.forward for part in cost.layers) / len(cost.layers)
        move = ring_costs.quicker_move(job, stages, cost.hidden, in_batch, True, link, seconds)
        return Way(RING, stages, zero_stage, move)

    def at(self, way: Way, tokens: int, leanest: bool = False) -> Answer:
        """With ``leanest``, a pipeline is cut for memory alone, which is found sooner."""
        args, cost, job = self.args, self._cost_at(tokens), self._job(way)
        script = Script(cost, args.reference, args.reference and not args.lora)
        if way.kind == STOCK:
            return self._answer(way, tokens, job, under_stock_zero(script, job))
        if way.kind == RING:
            ring = RingEstimate(script, job, way.move, self.device)
            return self._answer(way, tokens, job, ring.outlook())._replace(ring=ring)
        layouts = Layouts(cost, cost, PipelineSettings(), job)
        layout = layouts.leanest() if leanest else layouts.best()
        plan = layout.plan
        choices = [choice for rank in plan.ranks for choice in rank.choices]
        on_host = OnHost(self._host_bytes_of_pipeline(layout, cost, job), args.offload_optimizer)
        fits = plan.fits and self._host_has_room(on_host)
        seconds = plan.seconds + host_update_seconds(self.shapes.trained / args.ranks) * args.offload_optimizer
        sent = plan.sent * (args.ranks > 1)
        return Answer(way, tokens, job, max(plan.peaks), fits, seconds, sent, choices, on_host, layout)

    def _answer(self, way: Way, tokens: int, job: Job, outlook: Outlook) -> Answer:
        fits = outlook.fits and self._host_has_room(outlook.on_host)
        figures = outlook.peak, fits, outlook.seconds, outlook.sent
        return Answer(way, tokens, job, *figures, [outlook.choice], outlook.on_host)

    def _host_bytes_of_pipeline(self, layout: Layout, cost: ModelCost, job: Job) -> float:
        """The first stage has a micro-batch in flight for each stage."""
        first = layout.plan.choice_of(0)
        in_flight = min(layout.plan.placement.stages, job.num_micro_batches)
        inputs = first.is_offloaded * len(first.recomputed) * in_flight * cost.hidden
        updated = self.shapes.trained / self.args.ranks * self.args.offload_optimizer
        return inputs + offloaded_bytes(updated, job.training)

    def _host_has_room(self, on_host: OnHost) -> bool:
        return self.args.host_memory is None or on_host.size <= self.args.host_memory

    def longest(self, way: Way) -> Answer:
        """For the longest row that fits or, if none does, for a short one."""
        shortest = self.at(way, _LENGTHS[0], leanest=True)
        if not shortest.fits:
            return shortest
        too_long = bisect.bisect_left(_LENGTHS, True, 1, key=lambda tokens: not self.at(way, tokens, True).fits)
        return self.at(way, _LENGTHS[too_long - 1], leanest=True)

    def _estimate(self, tokens: int) -> ModelCost:
        batch = BatchShape(tokens * self.args.micro_batch_size, tokens)
        precision = Precision(self._width, self._width, self.args.bits)
        return estimate(self.shapes.architecture, batch, precision, self.device)

    def _training(self, way: Way) -> Training:
        return Training(
            zero_stage=way.zero_stage,
            replicas=self.args.ranks // way.stages,
            weight_bytes=self._width,
            gradient_bytes=self._width,
            bf16=self.args.dtype == "bf16",
            bucket=min(self.shapes.architecture.width**2 or _LARGEST_BUCKET, _LARGEST_BUCKET),
            offloads_optimizer=self.args.offload_optimizer,
            on_host=self.args.device == "cpu",
        )

    def _job(self, way: Way) -> Job:
        args, training = self.args, self._training(way)
        in_step = args.batch_size // args.micro_batch_size if args.batch_size else _MICRO_BATCHES_PER_RANK * args.ranks
        count = max(in_step // (training.replicas if way.kind == POOLED else args.ranks), 1)
        return Job(training, count, (args.memory,) * way.stages, self.device.link)
