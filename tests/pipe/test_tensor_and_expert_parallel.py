"""Pipelines with a tensor-parallel dimension, and with DeepSpeed's MoE layer."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import nn

from tests.harness import device, on_ranks
from tests.pipe.trial import VOCAB, WIDTH, initialize, module_for, skipped_where_lacking, token_loss, tokens, whole


class SumOverSlices(torch.autograd.Function):
    """Sums in the forward pass or in the backward pass, as Megatron's two mappings do."""

    @staticmethod
    def forward(ctx, x, group, in_forward):
        ctx.group, ctx.in_forward = group, in_forward
        return summed(x, group) if in_forward else x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return (gradient if ctx.in_forward else summed(gradient, ctx.group)), None, None


def summed(x, group):
    x = x.clone()
    if group is not None:
        dist.all_reduce(x, group=group)
    return x


class SlicedBlock(nn.Module):
    group = None

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 8, bias=False), nn.Linear(8, WIDTH, bias=False)

    def keep_slice(self, index):
        self.up.weight = nn.Parameter(self.up.weight.detach().chunk(2)[index].clone())
        self.down.weight = nn.Parameter(self.down.weight.detach().chunk(2, 1)[index].clone())
        self.up.weight.model_parallel = self.down.weight.model_parallel = True

    def forward(self, inputs):
        x, mask = inputs if isinstance(inputs, tuple) else (inputs, inputs > -1)
        hidden = torch.tanh(self.up(SumOverSlices.apply(self.norm(x), self.group, False)))
        return x + SumOverSlices.apply(self.down(hidden), self.group, True) * mask, mask


class Head(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs[0])


def reference_step(model, batches, clip):
    model.zero_grad()
    loss = sum(token_loss(model(inputs), labels) for inputs, labels in batches) / len(batches)
    loss.backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    return loss.item()


def config_for(zero, schedule, **extra):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 4,
        "gradient_clipping": 0.1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": zero, "reduce_bucket_size": 1000},
        "zero_ext": {"pipeline": {"schedule": schedule}},
        **extra,
    }


def sliced_engine(schedule, zero, partitioned=(True, True)):
    torch.manual_seed(0)
    layers = [nn.Embedding(VOCAB, WIDTH), *(SlicedBlock() for _ in range(6)), Head(WIDTH, VOCAB)]
    reference = copy.deepcopy(nn.Sequential(*layers))
    topology = PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=dist.get_world_size() // 4)
    for block in layers[1:-1]:
        block.keep_slice(topology.get_coord(dist.get_rank()).model)
    module = module_for(schedule, layers, topology=topology, loss_fn=token_loss)
    for block in layers[1:-1]:
        block.group = module.mpu().get_slice_parallel_group()
    pipeline = dict(zip(("pipe_partitioned", "grad_partitioned"), partitioned, strict=True))
    config = config_for(zero, schedule, pipeline=pipeline)
    return initialize(model=module, optimizer=torch.optim.SGD(module.parameters(), lr=1.0), config=config), reference


def train_sliced(engine, reference, step):
    grid = engine.grid
    data = [tokens(4, 10 * step + replica, lengths=(5, 3), size=1) for replica in range(grid.data_parallel_size)]
    loss = engine.train_batch(iter(data[grid.data_parallel_id]))
    assert loss.item() == pytest.approx(reference_step(reference, [*itertools.chain(*data)], 0.1), rel=1e-4)
    for name, parameter in engine.module.named_parameters():
        expected = reference.get_parameter(name).detach()
        if getattr(parameter, "model_parallel", False):
            expected = expected.chunk(2, int("down" in name))[grid.get_slice_parallel_rank()]
        torch.testing.assert_close(whole(parameter), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("schedule", "zero", "partitioned"),
    [
        ("1f1b", 0, (True, True)),
        ("zb1p", 0, (True, False)),
        ("interleaved", 1, (False, True)),
        ("dualpipev", 0, (True, True)),
        ("zbv", 2, (False, False)),
        ("v_half", 1, (True, True)),
    ],
)
@on_ranks(4)
def test_two_stages_by_two_slices(schedule, zero, partitioned):
    engine, reference = sliced_engine(schedule, zero, partitioned)
    for step in range(2):
        train_sliced(engine, reference, step)


class Columns(nn.Module):
    """Ends a stage in the middle of a sliced block, so its hidden tensor differs between the ranks."""

    def __init__(self, weight, order):
        super().__init__()
        self.weight, self.order = nn.Parameter(weight.detach().clone()), order

    def forward(self, x):
        return (x @ self.weight, (x > -1).float())[:: self.order]


class Rows(Columns):
    def forward(self, pair):
        hidden, mask = pair[:: self.order]
        return SumOverSlices.apply(hidden.tanh() @ self.weight, self.group, True) * mask


@on_ranks(4)
def test_a_first_tensor_or_gradient_that_differs_between_the_ranks_is_sent_whole():
    for order in (1, -1):
        torch.manual_seed(0)
        up, down = torch.randn(8, 6, requires_grad=True), torch.randn(6, 8, requires_grad=True)
        data = [tuple(torch.randn(2, 1, 8)) for _ in range(4)]
        topology = PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=1)
        part = topology.get_coord(dist.get_rank()).model
        layers = [Columns(up.chunk(2, 1)[part], order), Rows(down.chunk(2)[part], order)]
        module = module_for("1f1b", layers, topology=topology, loss_fn=nn.functional.mse_loss)
        layers[1].group = module.mpu().get_slice_parallel_group()
        config = config_for(0, "1f1b", gradient_clipping=0.0)
        initialize(model=module, optimizer=torch.optim.SGD(module.parameters(), lr=1.0), config=config).train_batch(
            iter(data)
        )
        (sum(nn.functional.mse_loss((x @ up).tanh() @ down * (x > -1), y) for x, y in data) / 4).backward()
        expected = [(up - up.grad).chunk(2, 1)[part], (down - down.grad).chunk(2)[part]]
        torch.testing.assert_close(whole(layers[module.stage_id].weight), expected[module.stage_id].detach())


@pytest.mark.slow
@pytest.mark.parametrize("zero", [2, 3])
@on_ranks(8)
def test_slices_with_sharded_replicas(zero):
    engine, reference = sliced_engine("1f1b", zero)
    for step in range(2):
        train_sliced(engine, reference, step)


@on_ranks(4)
def test_partitioning_halves_the_bytes_sent():
    sent = {}
    for partitioned in (False, True):
        engine, _ = sliced_engine("1f1b", 0, (partitioned, partitioned))
        sizes, stock = [], dist.batch_isend_irecv

        def counting(operations, sizes=sizes, stock=stock):
            sizes += [op.tensor.nbytes for op in operations if op.op is dist.isend]
            return stock(operations)

        dist.batch_isend_irecv = counting
        engine.train_batch(iter(tokens(4, size=1, lengths=[20])))
        dist.batch_isend_irecv, sent[partitioned] = stock, max(sizes)
    assert sent[True] * 2 == sent[False]


@on_ranks(4)
def test_data_that_only_the_first_slice_reads():
    """As in Megatron, where the batch function broadcasts. Its end reaches the slices that have no iterator."""
    engine, reference = sliced_engine("1f1b", 0)
    grid, data = engine.grid, tokens(6, size=1)

    def broadcast(batch):
        pair = torch.stack(batch) if batch else torch.empty(2, 1, 5, dtype=torch.long)
        dist.broadcast(pair, grid.slice_group[0], grid.get_slice_parallel_group())
        return pair[0], pair[1]

    engine.set_batch_fn(broadcast)
    loss = engine.train_batch(iter(data) if grid.get_slice_parallel_rank() == 0 else None)
    assert loss.item() == pytest.approx(reference_step(reference, data[:4], 0.1), rel=1e-4)
    with pytest.raises(StopIteration):
        engine.train_batch()


class Routed(nn.Module):
    """Two experts, each token going to one. ``dense`` computes the same without DeepSpeed."""

    def __init__(self, dense, ep_size):
        super().__init__()
        expert = nn.Linear(WIDTH, WIDTH)
        self.moe = MoE(WIDTH, expert, 2, ep_size, min_capacity=0, drop_tokens=False, use_rts=False)
        first = dist.get_rank() % ep_size
        self.twins = [(self.moe.deepspeed_moe.gate.wg, dense.gate)]
        self.twins += zip(self.moe.deepspeed_moe.experts.deepspeed_experts, dense.experts[first:], strict=False)
        for mine, theirs in self.twins:
            mine.load_state_dict(theirs.state_dict())

    def forward(self, x):
        return x + self.moe(x)[0]


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(WIDTH, 2, bias=False), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in "ab")

    def forward(self, x):
        weight, choice = self.gate(x).softmax(-1).max(-1, keepdim=True)
        return x + weight * torch.where(choice == 0, self.experts[0](x), self.experts[1](x))


def expert_engine(schedule, zero, ep_size, routed, seed=0, **extra):
    torch.manual_seed(seed)
    reference = nn.Sequential(nn.Embedding(VOCAB, WIDTH), Dense(), Dense(), nn.Linear(WIDTH, VOCAB))
    layers = [Routed(layer, ep_size) if i in routed else copy.deepcopy(layer) for i, layer in enumerate(reference)]
    module = module_for(schedule, layers, ranks=2, loss_fn=token_loss)
    groups = split_params_into_different_moe_groups_for_optimizer({"params": list(module.parameters()), "name": "all"})
    config = config_for(zero, schedule, **extra)
    return initialize(model=module, optimizer=torch.optim.SGD(list(groups), lr=1.0), config=config), reference, layers


def train_routed(engine, reference, tolerance=1e-4):
    for step in range(2):
        data = [tokens(4, 10 * step + replica) for replica in range(2)]
        loss = engine.train_batch(iter(data[engine.grid.data_parallel_id]))
        assert loss.item() == pytest.approx(reference_step(reference, data[0] + data[1], 0.1), rel=tolerance)


@pytest.mark.parametrize(
    ("schedule", "zero", "ep_size", "routed"),
    [("1f1b", 0, 2, [2]), ("1f1b", 0, 1, [1]), ("zb1p", 1, 2, [1]), ("dualpipev", 2, 2, [2]), ("1f1b", 0, 2, [1, 2])],
)
@on_ranks(4)
def test_experts(schedule, zero, ep_size, routed):
    engine, reference, layers = expert_engine(schedule, zero, ep_size, routed)
    train_routed(engine, reference)
    held = set(engine.module.modules())
    for mine, theirs in (twin for index in routed if layers[index] in held for twin in layers[index].twins):
        torch.testing.assert_close(mine.weight, theirs.weight.to(device()), atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("routed", [[2], [1, 2]])
@pytest.mark.parametrize("zero", [0, 2])
@on_ranks(4)
def test_experts_resume(zero, routed):
    first, second = (expert_engine("1f1b", zero, 2, routed, seed)[0] for seed in (0, 1))
    first.train_batch(iter(tokens(4, dist.get_rank() % 2)))
    first.save_checkpoint("saved")
    with skipped_where_lacking():
        second.load_checkpoint("saved")
    for step in range(2):
        data = tokens(4, 10 * step + dist.get_rank() % 2)
        assert first.train_batch(iter(data)).item() == second.train_batch(iter(data)).item()
