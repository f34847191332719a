"""Simulates the ring against ZeRO-3 on 8 and 64 GPUs: ``python -m benchmarks.ring_at_scale``.

The ring's time comes from its real plan. ZeRO-3's is a formula that favours it. docs/benchmarks.md has the assumptions.
"""

from collections.abc import Iterator
from typing import NamedTuple

from zero_ext.plan.ring import RingPlacement, owners_of
from zero_ext.plan.simulator import simulate_wave

FLOPS = 4e14  # that a GPU sustains
BYTES = 2  # of a weight, a gradient or an activation
ACCUMULATION = 8
STAGES = 8
HEADER_SECONDS = 2e-4  # for each of the ring's transfers: its header on the side channel, and the Python around it


class Model(NamedTuple):
    name: str
    layers: int
    width: int
    layer_weights: float
    head_weights: float  # the embedding has as many again


class Link(NamedTuple):
    name: str
    bytes_per_second: float  # for each GPU, in each direction
    latency: float

    def collective(self, elements: float, ranks: int) -> "Cost":
        """An all-gather or a reduce-scatter."""
        sent = BYTES * elements * (ranks - 1) / ranks
        return Cost(sent / self.bytes_per_second + (ranks - 1) * self.latency, sent)


class Cost(NamedTuple):
    seconds: float
    sent: float  # bytes, by one GPU


JOBS = {8: Model("Llama 8B", 32, 4096, 218e6, 525e6), 64: Model("Llama 70B", 80, 8192, 856e6, 1051e6)}
LINKS = Link("NVLink", 200e9, 5e-6), Link("PCIe", 20e9, 1e-5), Link("Ethernet", 25e9 / 8, 5e-5)
TOKENS = 1024, 4096, 16384


def forward_seconds(model: Model, tokens: int) -> tuple[float, float]:
    """Of one layer, with causal attention over one sequence, and of the head."""
    return 2 * tokens * (model.layer_weights + tokens * model.width) / FLOPS, 2 * tokens * model.head_weights / FLOPS


def zero_3_step(model: Model, gpus: int, link: Link, tokens: int) -> Cost:
    """A pass takes the longer of its computing and its collectives, as if the two overlapped perfectly."""
    layer, head = forward_seconds(model, tokens)
    parts = [link.collective(size, gpus) for size in [model.layer_weights] * model.layers + [model.head_weights] * 2]
    compute, (gather, sent) = model.layers * layer + head, map(sum, zip(*parts, strict=True))
    return Cost(ACCUMULATION * 3 * max(compute, gather), ACCUMULATION * 3 * sent)


def ring_step(model: Model, gpus: int, link: Link, tokens: int) -> Cost:
    """Rings of ``STAGES`` GPUs with ZeRO-1 among their replicas. Nothing overlaps."""
    (layer, head), hidden = forward_seconds(model, tokens), BYTES * tokens * model.width
    transfer = HEADER_SECONDS + link.latency + hidden / link.bytes_per_second
    owners = owners_of([1] * model.layers, STAGES)
    forward = simulate_wave(RingPlacement(STAGES, owners), layer, transfer)
    backward = simulate_wave(RingPlacement(STAGES, owners[::-1]), 2 * layer, transfer)
    outer, share = 2 * model.head_weights, (model.layers * model.layer_weights + 2 * model.head_weights) / STAGES
    in_ring, among_replicas = link.collective(outer, STAGES), link.collective(share, gpus // STAGES)
    seconds = ACCUMULATION * (forward.time + backward.time + 3 * head) + 2 * (in_ring.seconds + among_replicas.seconds)
    waves = ACCUMULATION * (forward.transfers + backward.transfers) / STAGES * hidden
    return Cost(seconds, waves + 2 * (in_ring.sent + among_replicas.sent))


def table() -> Iterator[str]:
    yield f"| GPUs | Model | Tokens | Sent, ring / ZeRO-3 | {' | '.join(link.name for link in LINKS)} |"
    yield "|---" * (4 + len(LINKS)) + "|"
    for gpus, model in JOBS.items():
        for tokens in TOKENS:
            pairs = [(ring_step(model, gpus, link, tokens), zero_3_step(model, gpus, link, tokens)) for link in LINKS]
            gains = " | ".join(f"{zero.seconds / ring.seconds:.2f}" for ring, zero in pairs)
            yield f"| {gpus} | {model.name} | {tokens:,} | {pairs[0][0].sent / pairs[0][1].sent:.3f} | {gains} |"


if __name__ == "__main__":
    print("Simulated: ZeRO-3's step time over the ring's. Below 1, ZeRO-3 is faster.\n", *table(), sep="\n")
