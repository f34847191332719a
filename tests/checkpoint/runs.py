"""One small model in any layout, and the same model trained unsplit in one process."""

import copy

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed.utils import groups
from torch import nn

import zero_ext
from tests.harness import device
from tests.pipe.trial import PRECISIONS, Shared, module_for, skipped_where_lacking

VOCAB, WIDTH, MICRO_BATCHES = 11, 5, 8


class Scaled(nn.Linear):
    """Has a buffer, and a parameter with no dimensions."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.rand(()) + 0.5)
        self.register_buffer("shift", torch.randn(WIDTH))

    def forward(self, x):
        return x + torch.tanh(super().forward(x) + self.shift.to(x.dtype)) * self.gain


def model(seed=0):
    """The head is tied to the embedding, and one layer is frozen."""
    torch.manual_seed(seed)
    layers = nn.Sequential(nn.Embedding(VOCAB, WIDTH), *(Scaled() for _ in range(6)), nn.Linear(WIDTH, VOCAB, False))
    layers[-1].weight = layers[0].weight
    layers[2].requires_grad_(False)
    return layers


def loss_of(logits, labels):
    return F.cross_entropy(logits.float(), labels)


def project(embedding, hidden):
    return F.linear(hidden, embedding.weight)


def batches(step):
    """All replicas get the same, so that every layout gives the same losses."""
    generator = torch.Generator().manual_seed(step)
    return [tuple(torch.randint(VOCAB, (2, 4), generator=generator)) for _ in range(MICRO_BATCHES)]


def grouped(layers, held, rates=(0.05, 0.02, 0.01)):
    """The embedding, the early layers and the late layers have their own rates. A rank lists only its own groups."""
    members = [layers[:1], layers[1:4], layers[4:-1]]
    found = [[p for p in part.parameters() if p in held and p.requires_grad] for part in members]
    return [{"params": parameters, "lr": rate} for parameters, rate in zip(found, rates, strict=True) if parameters]


def nadam(parameter_groups):
    """Its state has two running numbers beside the moments. The epsilon keeps rounding noise small."""
    return torch.optim.NAdam(parameter_groups, eps=1e-3)


def schedule_for(optimizer):
    rates = torch.optim.lr_scheduler
    phases = [rates.LinearLR(optimizer, 0.5, total_iters=3), rates.CosineAnnealingLR(optimizer, 40)]
    return rates.SequentialLR(optimizer, phases, [3])


class Unsplit:
    def __init__(self, optimizer=nadam):
        self.layers = model()
        self.optimizer = optimizer(grouped(self.layers, set(self.layers.parameters())))
        self.scheduler, self.steps = schedule_for(self.optimizer), 0

    def step(self):
        loss = sum(loss_of(self.layers(x), y) for x, y in batches(self.steps)) / MICRO_BATCHES
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        self.steps += 1
        return loss.item()


class Run:
    """``stages=None`` is an engine without a pipeline. Any other seed than 0 also gives other learning rates."""

    def __init__(self, stages=None, zero=0, schedule="1f1b", precision="fp32", seed=1, **options):
        groups.mpu = None  # DeepSpeed keeps the last pipeline's grid for the whole process
        self.layers = module = options.pop("model", model)(seed)
        optimizer, stock = options.pop("optimizer", nadam), options.pop("stock", False)
        if stages:
            specs = [Shared(module[0]), *module[1:-1], Shared(module[0], project)]
            module = module_for(schedule, specs, stages, loss_fn=loss_of, **options.pop("module", {}))
        rates = {"rates": (1.0, 2.0, 3.0)} if seed else {}
        optimizer = optimizer(grouped(self.layers, set(module.parameters()), **rates))
        sharding = {"stage": zero, "reduce_bucket_size": 500, "stage3_param_persistence_threshold": WIDTH}
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": MICRO_BATCHES,
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": {**sharding, **options.pop("sharding", {})},
            **({"zero_ext": {"pipeline": {"schedule": schedule}}} if stages and not stock else {}),
            **copy.deepcopy(PRECISIONS[precision]),
            **options,
        }
        with skipped_where_lacking():
            arguments = {"optimizer": optimizer, "lr_scheduler": schedule_for(optimizer), "config": config}
            self.engine = (deepspeed if stock else zero_ext).initialize(model=module, **arguments)[0]

    def step(self):
        engine, data = self.engine, batches(self.engine.global_steps)
        if isinstance(engine, deepspeed.PipelineEngine):
            return engine.train_batch(iter(data)).item()
        losses = []
        for inputs, labels in data:
            losses.append(loss_of(engine(inputs.to(device())), labels.to(device())))
            engine.backward(losses[-1])
            engine.step()
        return torch.stack(losses).mean().item()

    def weights(self):
        """Those that this rank holds, under the unsplit model's names."""
        held = set(self.engine.module.parameters())
        with zero_ext.GatheredParameters(self.engine.module):
            return {n: p.detach().to("cpu", copy=True) for n, p in self.layers.named_parameters() if p in held}
