"""A pipeline engine side by side with the same model unsplit, in one process and in fp32."""

import contextlib
import copy

import deepspeed
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.pipe import TiedLayerSpec
from torch import nn

import zero_ext
from zero_ext.pipe.runtime import wire
from zero_ext.plan.schedules import SCHEDULES, placement_for
from zero_ext.quantized import is_packed

WIDTH, VOCAB = 12, 23
wire.INLINE_BYTES = 200  # so that these tiny models use both routes, in the header and beside it
ALL_SCHEDULES = list(SCHEDULES)
PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "bf16_wide": {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
    "fp16": {"fp16": {"enabled": True, "loss_scale": 256}},
    "autocast": {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
}
TOLERANCES = {"fp32": 2e-4, "bf16": 0.08, "bf16_wide": 0.08, "fp16": 0.02, "autocast": 0.08}


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Around(nn.Module):
    """A layer between two functions, which decide what crosses a boundary."""

    def __init__(self, layer, before=None, after=None):
        super().__init__()
        self.layer, self.before, self.after = layer, before, after

    def forward(self, x):
        y = self.layer(self.before(x) if self.before else x)
        return self.after(y) if self.after else y


class Shared(TiedLayerSpec):
    """Ties a layer that already exists."""

    def __init__(self, layer, forward_fn=None):
        super().__init__("shared", type(layer), forward_fn=forward_fn)
        self.layer = layer

    def build(self, log=False):
        return self.layer


def language_layers(stages, pack=None, unpack=None):
    """At least one block to a stage, between an embedding and a head."""
    layers = [nn.Embedding(VOCAB, WIDTH), *(Block() for _ in range(2 * stages - 2)), nn.Linear(WIDTH, VOCAB, False)]
    if pack or unpack:
        last = len(layers) - 1
        return [Around(layer, unpack if i else None, pack if i < last else None) for i, layer in enumerate(layers)]
    return layers


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def project(embedding, hidden):
    return F.linear(hidden, embedding.weight)


def tokens(count, seed=0, lengths=(5,), size=2):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(2, size, lengths[index % len(lengths)]) for index in range(count)]
    return [tuple(torch.randint(VOCAB, shape, generator=generator)) for shape in shapes]


def module_for(schedule, layers, ranks=None, **options):
    options = {"partition_method": "uniform", **options}
    if "topology" not in options:
        options["num_stages"] = ranks or dist.get_world_size()
    if placement_for(schedule, 1).v_shaped:
        if not hasattr(deepspeed.pipe, "DualPipeVModule"):
            pytest.skip("this DeepSpeed has no DualPipeVModule")
        return deepspeed.pipe.DualPipeVModule(layers, **options)
    if schedule == "interleaved":
        return zero_ext.PipelineModule(layers, **{"stages_per_rank": 2, **options})
    return deepspeed.PipelineModule(layers, **options)


def require_exact_stock():
    if "_backward_prologue_per_tensor" not in vars(deepspeed.PipelineEngine):
        pytest.skip("this release's own pipeline divides gradients by the micro-batch count once for every stage")


@contextlib.contextmanager
def skipped_where_lacking():
    try:
        yield
    except zero_ext.ZeroExtError as error:
        if "lacks" in str(error) and not deepspeed.__version__.startswith("0.20."):
            pytest.skip(str(error))
        raise


def initialize(stock=False, **arguments):
    if stock:
        require_exact_stock()
    with skipped_where_lacking():
        return (deepspeed if stock else zero_ext).initialize(**arguments)[0]


def whole(parameter):
    if is_packed(parameter):  # its bytes may read as NaN
        return parameter.data.view(torch.uint8).to("cpu", torch.float32)
    with zero_ext.GatheredParameters(parameter):
        return parameter.detach().to("cpu", torch.float32, copy=True)


def master(engine, parameter):
    """The fp32 copy that the optimizer updates. A half-precision weight rounds a small update away."""
    if parameter.dtype not in (torch.float16, torch.bfloat16) or not parameter.requires_grad:
        return whole(parameter)
    if (found := deepspeed.utils.safe_get_full_fp32_param(parameter)) is None:
        groups = zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True)
        found = next(b for halves, fulls in groups for a, b in zip(halves, fulls, strict=True) if a is parameter)
    found = found.detach().to("cpu", torch.float32, copy=True)
    assert torch.equal(found.to(parameter.dtype).float(), whole(parameter))
    return found


class Trial:
    def __init__(
        self,
        schedule="1f1b",
        *,
        ranks=None,
        count=None,
        layers=language_layers,
        loss_fn=token_loss,
        tied=False,
        zero=0,
        precision="fp32",
        clip=0.0,
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.5),
        scheduler=None,
        overlap=False,
        reduce=None,
        config=None,
        stock=False,
        seed=0,
        training_data=None,
        **module_options,
    ):
        ranks = ranks or dist.get_world_size()
        self.count, self.loss_fn, self.clip = count or 2 * ranks, loss_fn, clip
        self.tolerance = TOLERANCES[precision]
        torch.manual_seed(seed)
        self.layers = layers(ranks * module_options.get("stages_per_rank", placement_for(schedule, 1).stages_per_rank))
        if dtype := {"bf16": torch.bfloat16, "bf16_wide": torch.bfloat16, "fp16": torch.float16}.get(precision):
            for parameter in nn.Sequential(*self.layers).parameters():  # so that both start from the same values
                parameter.data.copy_(parameter.data.to(dtype))
        specs = list(self.layers)
        if tied:
            self.layers[-1].weight = self.layers[0].weight
            specs[0], specs[-1] = Shared(self.layers[0]), Shared(self.layers[0], project)
        self.reference = copy.deepcopy(nn.Sequential(*self.layers))
        self.reference_optimizer = optimizer(list(self.reference.parameters()))
        self.reference_scheduler = scheduler and scheduler(self.reference_optimizer)
        twins = list(zip(nn.Sequential(*self.layers).parameters(), self.reference.parameters(), strict=True))

        self.starts = [parameter.detach().clone() for parameter in self.reference.parameters()]
        module = module_for(schedule, specs, ranks, loss_fn=loss_fn, **module_options)
        held = set(module.parameters())
        self.twins = [(mine, theirs, theirs.detach().clone()) for mine, theirs in twins if mine in held]
        sharding = {"stage": zero, "reduce_bucket_size": 500, "stage3_param_persistence_threshold": WIDTH}
        config = dict(config or {})
        self.config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": self.count,
            "gradient_clipping": clip,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": {**sharding, **config.pop("zero_optimization", {})},
            **(
                {}
                if stock
                else {"zero_ext": {"pipeline": {"schedule": schedule, "overlap": overlap, "reduce": reduce}}}
            ),
            **PRECISIONS[precision],
            **config,
        }
        self.engine = initialize(
            stock,
            model=module,
            optimizer=optimizer(list(module.parameters())),
            lr_scheduler=scheduler,
            config=self.config,
            training_data=training_data,
        )
        self.replica, self.replicas = self.engine.grid.data_parallel_id, self.engine.dp_world_size

    def data(self, seed=0, **options):
        """Each replica's own micro-batches."""
        return [tokens(self.count, 100 * seed + replica, **options) for replica in range(self.replicas)]

    def reference_loss(self, data):
        losses = [self.loss_fn(self.reference(inputs), labels) for batches in data for inputs, labels in batches]
        if isinstance(losses[0], zero_ext.LossSum):
            return sum(loss.total for loss in losses) / sum(loss.count for loss in losses)
        return sum(losses) / len(losses)

    def step_reference(self, data):
        loss = self.reference_loss(data)
        loss.backward()
        self.reference_norm = nn.utils.clip_grad_norm_(self.reference.parameters(), self.clip or float("inf"))
        self.reference_optimizer.step()
        self.reference_optimizer.zero_grad()
        if self.reference_scheduler:
            self.reference_scheduler.step()
        return loss.item()

    def step(self, data=None, feed=iter):
        """Train both on ``data``, and compare the losses and everything that the weights have learnt so far."""
        data = data or self.data(self.engine.global_steps)
        loss = self.engine.train_batch(feed(data[self.replica]))
        assert loss.item() == pytest.approx(self.step_reference(data), rel=self.tolerance)
        self.check_weights()
        return loss

    def errors(self):
        """For each tensor, the error of all that it has learnt, as a multiple of what is allowed."""
        for mine, theirs, start in self.twins:
            rounding = start.norm() * torch.finfo(torch.float32).eps
            allowed = self.tolerance * (theirs.detach() - start).norm() + rounding
            yield ((master(self.engine, mine) - theirs.detach()).norm() / (allowed + 1e-30)).item()

    def check_weights(self):
        errors = list(self.errors())
        assert all(error <= 1 for error in errors), errors

    def continue_from(self, other):
        """The unsplit model takes over another trial's, whose checkpoint the engine has loaded."""
        self.reference.load_state_dict(other.reference.state_dict())
        self.reference_optimizer.load_state_dict(other.reference_optimizer.state_dict())
        if self.reference_scheduler:
            self.reference_scheduler.load_state_dict(other.reference_scheduler.state_dict())
        starts = dict(zip(self.reference.parameters(), other.starts, strict=True))
        self.twins = [(mine, theirs, starts[theirs]) for mine, theirs, _ in self.twins]

    def run(self, steps=2):
        for _ in range(steps):
            self.step()


def adam(parameters):
    """Its large epsilon keeps rounding noise in a tiny gradient from becoming a full step."""
    return torch.optim.Adam(parameters, lr=0.05, eps=1e-3)
