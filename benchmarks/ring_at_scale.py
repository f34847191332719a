"""Simulates the ring on GPUs, beside ZeRO-3 and expert parallelism: ``python -m benchmarks.ring_at_scale``.

The ring's times come from the cost model by which it chooses its size and what moves. The others' are formulas that
favour them. ring_at_scale.md has the assumptions and the tables.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zero_ext.budget.planner import ring_costs
from zero_ext.budget.planner.costs import GPU, Link
from zero_ext.budget.planner.ring_costs import HOST_SECONDS_PER_LAYER, Move, RingJob, collective_seconds

BYTES = 2  # of a weight, a gradient or an activation
ACCUMULATION = 8
LINKS = {"NVLink": Link(200e9, 5e-6), "PCIe": Link(20e9, 1e-5), "Ethernet": Link(25e9 / 8, 5e-5)}
TOKENS = 1024, 4096, 16384


class Model(NamedTuple):
    name: str
    layers: int
    width: int
    attention_width: int
    dense_weights: float  # of a layer, outside its experts
    head_weights: float  # the embedding has as many again
    expert_weights: float = 0  # of a layer
    experts: int = 1
    chosen_experts: int = 0  # for each token
    adapter_weights: float = 0  # of a layer. If there are any, nothing else trains, and layers are recomputed.

    @property
    def active_weights(self) -> float:
        return self.dense_weights + self.expert_weights * self.chosen_experts / self.experts


LLAMA_8B = Model("Llama 8B", 32, 4096, 4096, 218e6, 525e6)
LLAMA_70B = Model("Llama 70B", 80, 8192, 8192, 856e6, 1051e6)
LLAMA_8B_WITH_LORA = LLAMA_8B._replace(adapter_weights=1.3e6)
QWEN_30B = Model("Qwen3-30B-A3B", 48, 2048, 4096, 19.1e6, 311e6, 604e6, 128, 8)


class Step(NamedTuple):
    seconds: float
    sent: float  # bytes, by one GPU


class Case(NamedTuple):
    model: Model
    gpus: int
    link: Link
    tokens: int

    @property
    def job(self) -> RingJob:
        model = self.model
        weights = model.dense_weights + model.expert_weights + model.adapter_weights
        trained = model.adapter_weights or weights
        outer = 2 * model.head_weights
        sizes = BYTES * weights, BYTES * trained, weights, model.active_weights, BYTES * outer
        return RingJob(self.gpus, model.layers, *sizes, is_sharded=True)

    @property
    def hidden_bytes(self) -> int:
        return BYTES * self.tokens * self.model.width

    def layer_seconds(self, share_of_experts: float = 1.0) -> float:
        """Forward, with causal attention over one sequence. The backward pass takes twice as long."""
        model = self.model
        flops = 2 * self.tokens * (model.active_weights + self.tokens * model.attention_width)
        return GPU.seconds(flops, BYTES * model.expert_weights * share_of_experts)

    def head_seconds(self) -> tuple[float, float]:
        forward = 2 * self.tokens * self.model.head_weights / GPU.flops
        return forward, forward * (1 if self.model.adapter_weights else 2)


def automatic(case: Case) -> tuple[int, Move]:
    usual = case._replace(tokens=ring_costs.USUAL_TOKENS)
    stages = ring_costs.choose_stages(case.job, case.link, GPU.flops, usual.hidden_bytes, usual.tokens)
    size = case.hidden_bytes, case.tokens
    return stages, ring_costs.quicker_move(case.job, stages, *size, True, case.link, case.layer_seconds())


def ring_step(case: Case, streams: bool = False) -> Step:
    stages, move = automatic(case)
    route = case.job, stages, move, case.hidden_bytes
    upload = streams * case.job.layer_bytes * stages / case.gpus / GPU.host_bytes_per_second
    forward = ring_costs.wave_seconds(*route, case.link, case.layer_seconds(), False, upload)
    backward = ring_costs.wave_seconds(*route, case.link, 2 * case.layer_seconds(), True, upload)
    seconds = ACCUMULATION * (forward + backward + sum(case.head_seconds()))
    update = ring_costs.update_seconds(case.job, stages, move, case.link)
    return Step(seconds + update, ring_costs.bytes_sent(*route, ACCUMULATION))


def zero_3_step(case: Case, offloads: bool = False, overlaps: bool = True) -> Step:
    """With ``overlaps``, a pass takes the longer of its computing and its transfers."""
    job = case.job

    def collectives(of_layer: float, outer: float) -> float:
        for_layer, for_head = (collective_seconds(size, case.gpus, case.link) for size in (of_layer, outer / 2))
        return job.layers * for_layer + 2 * for_head

    upload = (job.layers * job.layer_bytes + job.outer_bytes) / case.gpus / GPU.host_bytes_per_second
    gather = collectives(job.layer_bytes, job.outer_bytes) + offloads * upload
    transfers = gather, gather + collectives(job.trained_bytes, job.outer_gradient_bytes)
    layers = job.layers * max(case.layer_seconds(), HOST_SECONDS_PER_LAYER)
    head_forward, head_backward = case.head_seconds()
    computing = layers + head_forward, 2 * layers + head_backward
    passes = zip(computing, transfers, strict=True)
    seconds = sum(max(both) if overlaps else sum(both) for both in passes)
    return Step(ACCUMULATION * seconds, ring_costs.zero3_bytes_sent(job, ACCUMULATION))


def expert_parallel_step(case: Case) -> Step:
    """Each GPU has an equal share of the experts and of the tokens. The other weights are under ZeRO-1."""
    model, to_others = case.model, 1 - 1 / case.gpus
    routed = case.hidden_bytes * model.chosen_experts
    exchange = case.link.seconds(routed * to_others)  # an all-to-all, of which a layer has two in each pass
    layer = case.layer_seconds(1 / case.gpus)
    passes = (max(times * layer + 2 * exchange, times * HOST_SECONDS_PER_LAYER) for times in (1, 2))
    dense = BYTES * (model.layers * model.dense_weights + 2 * model.head_weights)
    seconds = ACCUMULATION * (model.layers * sum(passes) + sum(case.head_seconds()))
    sent = ACCUMULATION * model.layers * 4 * routed + 2 * dense
    return Step(seconds + 2 * collective_seconds(dense, case.gpus, case.link), sent * to_others)


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def against_zero_3() -> str:
    def cell(case: Case) -> str:
        stages, move = automatic(case)
        return f"{zero_3_step(case).seconds / ring_step(case).seconds:.2f} ({stages}, {move})"

    rows = [
        [str(gpus), model.name, f"{tokens:,}", *(cell(Case(model, gpus, link, tokens)) for link in LINKS.values())]
        for gpus, model in ((8, LLAMA_8B), (64, LLAMA_70B))
        for tokens in TOKENS
    ]
    return _table(["GPUs", "Model", "Tokens", *LINKS], rows)


def streaming() -> str:
    rows = []
    for gpus in 1, 8:
        for tokens in 1024, 4096, 8192:
            case = Case(LLAMA_8B_WITH_LORA, gpus, LINKS["PCIe"], tokens)
            others = ring_step(case), zero_3_step(case, True), zero_3_step(case, True, overlaps=False)
            speeds = (f"{other.seconds / ring_step(case, streams=True).seconds:.2f}" for other in others)
            rows.append([str(gpus), f"{tokens:,}", *speeds])
    return _table(["GPUs", "Tokens", "All on the device", "ZeRO-3's offload", "The same with no overlap"], rows)


def experts() -> str:
    rows = []
    for name in "NVLink", "PCIe":
        for tokens in TOKENS:
            case = Case(QWEN_30B, 8, LINKS[name], tokens)
            ring, zero_3, parallel = (step(case) for step in (ring_step, zero_3_step, expert_parallel_step))
            figures = (f"{other.seconds / ring.seconds:.2f}" for other in (zero_3, parallel))
            chosen = ", ".join(map(str, automatic(case)))
            rows.append([name, f"{tokens:,}", chosen, *figures, f"{ring.sent / zero_3.sent:.3f}"])
    return _table(["Link", "Tokens", "Ring", "ZeRO-3", "Expert parallelism", "Sent, ring / ZeRO-3"], rows)


def tables() -> Iterator[tuple[str, str]]:
    yield 'ZeRO-3 against "stages": "auto", with the stages and what moves', against_zero_3()
    yield "Llama 8B with LoRA over PCIe, against all layers streamed from host memory", streaming()
    yield "Qwen3-30B-A3B on 8 GPUs", experts()


if __name__ == "__main__":
    print("Simulated: another way's step time over the ring's. Below 1, the other way is faster.")
    for title, table in tables():
        print(f"\n{title}\n\n{table}")
