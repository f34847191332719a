"""Plain PyTorch models, and layers that do what only their caller can do."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import zero_ext
from tests.harness import on_ranks, run_ranks
from tests.hf.ring.support import (
    USUAL,
    assert_trains_alike,
    assert_trains_alike_both_ways,
    own_batches,
    ring,
    step_ring,
)
from tests.hf.split.support import case, zero

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(WIDTH))

    def forward(self, x):
        self.level.lerp_(x.detach().abs().mean((0, 1)).to(self.level), 0.5)
        return super().forward(x) * self.level.to(x, copy=True)


class Reducing(Block):
    def forward(self, x):
        dist.all_reduce(mean := x.detach().float().mean())
        return super().forward(x) + mean.to(x)


class Hooked(Block):
    def __init__(self):
        super().__init__()
        self.up.register_forward_hook(lambda module, args, output: output * (1 + dist.get_rank()))


class Unlike(Block):
    """As an adapter that only some ranks have switched on."""

    def __init__(self):
        super().__init__()
        self.scale = 1.0 + dist.get_rank() / 4

    def forward(self, x):
        return super().forward(x) * self.scale


class Net(nn.Module):
    def __init__(self, block=Block, depth=4):
        torch.manual_seed(0)
        super().__init__()
        self.first, self.last = nn.Linear(3, WIDTH), nn.Linear(WIDTH, 1)
        self.blocks = nn.ModuleList(block() for _ in range(depth))

    def forward(self, points):
        return self.last(self.body(self.first(points.to(self.first.weight.dtype)))).float().square().mean()

    def body(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class WithSkips(Net):
    def body(self, x):
        skips = []
        for block in self.blocks[:2]:
            skips.append(x := block(x))
        for block in self.blocks[2:]:
            x = block(x + skips.pop())
        return x


class Looping(Net):
    def body(self, x):
        for number in (0, 1, 0, 3, 2, 2)[: 6 - dist.get_rank()]:
            x = self.blocks[number](x) / 2
        return x


class Checkpointing(Net):
    def body(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = Net(), Net(depth=3).requires_grad_(False)

    def forward(self, points):
        with torch.no_grad():
            target = self.teacher(points * 2)
        return (self.student(points) + target).square()


def points(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return [{"points": torch.randn(2, 3 + number, 3, generator=generator)} for number in range(count)]


def its_loss(model, batch):
    return model(**batch)


def slowly(model):
    return torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.02)


OPTIONS = {"data": points, "loss_of": its_loss, "optimizer": slowly, "steps": 3}


@pytest.mark.any_device
@on_ranks(2, timeout=240)
def test_models_of_the_users_own():
    for make in (Net, WithSkips, Looping, Two):
        with case(make.__name__):
            assert_trains_alike_both_ways(make, **OPTIONS)
    assert_trains_alike(Checkpointing, USUAL, **OPTIONS)
    engine = assert_trains_alike(Two, layers=["student.blocks"], **OPTIONS)
    assert not any(weight.is_meta for weight in engine.module.teacher.parameters())


@pytest.mark.any_device
@on_ranks(2, timeout=240)
def test_a_layer_that_cannot_run_on_its_owner_runs_on_its_caller_or_raises():
    reasons = {Counting: "writes to a buffer", Reducing: "runs a collective", Hooked: "has a hook", Unlike: "differ"}
    for block, reason in reasons.items():
        with case(block.__name__):
            assert_trains_alike(partial(Net, block), USUAL, **OPTIONS)
            assert_trains_alike(partial(Net, block), zero(3), memory_budget="1GB", **OPTIONS).destroy()
            with pytest.raises(zero_ext.ZeroExtError, match=f"cannot run on its owner, because .*{reason}"):
                step_ring(ring(Net(block), USUAL, move="activations"), own_batches(0, points), its_loss)


@on_ranks(2, timeout=240)
def test_models_for_sound_and_images_have_all_their_layers_split():
    def whisper():
        torch.manual_seed(0)
        sizes = {"d_model": 16, "num_mel_bins": 4, "max_source_positions": 6, "vocab_size": 20}
        for side in ("encoder", "decoder"):
            sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
        tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
        return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, **tokens)).train()

    def vit():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
        return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **sizes))

    def samples(key, shape, labels, count, seed):
        generator = torch.Generator().manual_seed(seed)
        values = [torch.randn(2, *shape, generator=generator) for _ in range(count)]
        return [{key: each, "labels": torch.randint(2, labels, generator=generator)} for each in values]

    sounds, images = (
        partial(samples, "input_features", (4, 12), (2, 5)),
        partial(samples, "pixel_values", (3, 8, 8), (2,)),
    )
    for make, data in ((whisper, sounds), (vit, images)):
        for move in ("activations", "weights"):
            with case(f"{make.__name__}, {move}"):
                engine = assert_trains_alike(make, zero(3), data, move=move)
                assert len(zero_ext.pipeline_stats(engine)[0]["layers"]) == 2


def test_one_rank_takes_the_same_line_and_sums_its_first_steps_up(capsys):
    run_ranks(1, train_automatically)
    run_ranks(2, train_automatically)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("zero_ext ring:")]
    assert len(lines) == 2 and "1 stage by 1 replica" in lines[0]
    assert all(word in lines[1] for word in ("2 stages", " move", "peak", "ZeRO-3", "idle"))


def train_automatically():
    assert_trains_alike(Net, USUAL, stages="auto", **OPTIONS | {"steps": 4})
