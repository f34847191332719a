"""State outside the layers' arguments and results: in the glue, in hooks and in globals. Also lost gradients."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

import zero_ext
from tests.harness import on_ranks
from tests.hf.split.support import MICRO_BATCHES, assert_trains_alike, case, everyones, split, weights_of
from tests.hf.split.test_architectures import first_without_targets
from tests.hf.split.tiny_models import micro_batches, tiny

SHARED = {}
LONG = 20  # the trial's rows are shorter
STRETCHING = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
llama = partial(tiny, "llama", initializer_range=0.1)


def growing(count, seed):
    return [micro_batches(1, seed, length)[0] for length in (20, 40, 24, 48)]


def mixed(count, seed):
    return [micro_batches(1, seed, length)[0] for length in (7, 22, 8, 25)]


class Counting(torch.nn.Module):
    """A rotary table that depends on how often it was called."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.calls, self.lengths = inner, 0, []
        self.register_buffer("rows", torch.zeros(()), persistent=False)

    def forward(self, hidden, position_ids):
        self.calls += 1
        self.rows += len(hidden)
        self.lengths.append(hidden.shape[1])
        return self.inner(hidden, position_ids * (self.calls + self.rows + len(self.lengths)).long())


def counting():
    model = llama()
    model.model.rotary_emb = Counting(model.model.rotary_emb)
    return model


def stretching():
    return llama(max_position_embeddings=16, rope_parameters=STRETCHING)


def stretching_in_each_layer():
    def own_table(attention, args, kwargs):
        return args, kwargs | {"position_embeddings": attention.rope(kwargs["hidden_states"], kwargs["position_ids"])}

    model = stretching()
    for layer in model.model.layers:
        layer.self_attn.rope = type(model.model.rotary_emb)(model.config)
        layer.self_attn.register_forward_pre_hook(own_table, with_kwargs=True)
    model.gradient_checkpointing_enable()
    return model


def assert_refused(engine, batches, reason, **options):
    before = weights_of(engine.module.model)
    with pytest.raises(zero_ext.ZeroExtError, match=reason):
        engine.train_batch(iter(batches), **options)
    torch.testing.assert_close(weights_of(engine.module.model), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@on_ranks(2, timeout=240)
def test_stateful_modules_act_once_for_each_micro_batch():
    for settings in ({"schedule": "zbv"}, {"schedule": "interleaved"}, {"schedule": "1f1b", "memory_budget": "1GB"}):
        with case(settings):
            assert_trains_alike(stretching, data=growing, steps=2, **settings)
            table = assert_trains_alike(counting, steps=2, **settings).module.model.model.rotary_emb
            assert (table.calls, table.rows, len(table.lengths)) == (8, 16, 8)
    with case("Transformers hooks the routers in the first pass"):
        assert_trains_alike(partial(tiny, "mixtral", output_router_logits=True), steps=2, schedule="zbv")
    with case("recomputed layers"):
        engine, whole = split(model := stretching_in_each_layer()), stretching_in_each_layer()
        engine.train_batch(iter(batches := growing(4, 0)))
        counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
        for batch, count in zip(batches, counts, strict=True):
            (whole(**batch, use_cache=False).loss * count / sum(counts)).backward()
        for name, weight in weights_of(model).items():
            expected = whole.get_parameter(name)
            torch.testing.assert_close(weight, expected.detach() - 0.5 * expected.grad)

    def count_at_the_end(model, args, output):
        model.model.rotary_emb.calls += 1

    (model := counting()).register_forward_hook(count_at_the_end)
    with pytest.raises(zero_ext.ConfigError, match="keeps state between forward passes"):
        split(model)


def passing(put, get):
    """The first layer passes something to the last, in long rows only."""
    model = llama()
    model.register_forward_pre_hook(lambda *_: SHARED.clear())
    first, last = model.model.layers[0].mlp, model.model.layers[3].mlp
    first.register_forward_hook(lambda _, args, output: put(model, output) if output.shape[1] >= LONG else None)
    last.register_forward_hook(lambda _, args, output: get(model, output) if output.shape[1] >= LONG else None)
    return model


def nested(model, output):
    SHARED.setdefault("by module", {}).setdefault(model.model.layers[0], []).append(output.detach().std())


ARRIVING = {
    "a number": (lambda _, x: SHARED.update(scale=3), lambda _, x: x * SHARED.get("scale", 1)),
    "a detached tensor": (lambda _, x: SHARED.update(skip=x.detach()), lambda _, x: x + SHARED.get("skip", 0)),
    "new containers": (nested, lambda model, x: x / sum(SHARED["by module"][model.model.layers[0]])),
    "the config": (
        lambda model, x: setattr(model.config, "gain", 2 + x.mean().item()),
        lambda model, x: x * getattr(model.config, "gain", 1),
    ),
    "an attribute": (
        lambda model, x: setattr(model.model.norm, "gain", 2 + x.mean().item()),
        lambda model, x: x * getattr(model.model.norm, "gain", 1),
    ),
}


@on_ranks(2, timeout=240)
def test_what_hooks_and_globals_pass_on_arrives_or_is_refused_and_logs_work():
    for name, hooks in ARRIVING.items():
        for schedule in ("1f1b", "zbv") if name == "a detached tensor" else ("1f1b",):
            with case(f"{name}, {schedule}"):
                assert_trains_alike(partial(passing, *hooks), data=mixed, steps=2, schedule=schedule)
    for schedule in ("1f1b", "zbv"):
        model = passing(lambda _, x: SHARED.update(skip=x), lambda _, x: x + SHARED.get("skip", 0))
        assert_refused(split(model, schedule=schedule), mixed(4, 0), r"model\.layers\.0 has left in .*SHARED\.skip")

    def with_penalty(model, batch):
        terms, mlps = [], [layer.mlp for layer in model.model.layers]
        handles = [mlp.register_forward_hook(lambda *values: terms.append(values[2].square().mean())) for mlp in mlps]
        try:
            return model(**batch).loss + sum(terms)
        finally:
            for handle in handles:
                handle.remove()

    engine = split(llama())
    engine.module.compute_loss = with_penalty
    assert_refused(engine, micro_batches(4), r"has left in .*terms\.0")

    for settings in ({"schedule": "1f1b", "memory_budget": "1GB"}, {"schedule": "zbv"}):
        with case(f"logs, {settings}"):
            check_logs(settings)


def check_logs(settings):
    log = {"calls": 0, "rows": torch.zeros(()), "in place": torch.zeros(()), "outputs": {}}

    def note(number, module, args, output):
        log["calls"] += 1
        log["rows"] = log["rows"] + len(output)
        log["in place"] += 1
        log["outputs"][number] = output
        log.setdefault("norms", []).append(output.norm().item())

    for number, layer in enumerate((model := llama()).model.layers):
        layer.mlp.register_forward_hook(partial(note, number))
    engine = assert_trains_alike(llama, model=model, steps=2, **settings)
    own = {number for stage in engine.stages for number in stage.layers}
    calls = 2 * MICRO_BATCHES * len(own)
    assert (log["calls"], log["rows"], log["in place"], len(log["norms"])) == (calls, 2 * calls, calls, calls)
    assert log["outputs"].keys() == own and {type(value) for value in log["norms"]} == {float}
    assert type(log["calls"]) is int and type(log["rows"]) is type(log["in place"]) is torch.Tensor


class Enclosed(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
    """It checkpoints around its ``__call__``, as Transformers once did, or ``always``."""

    always, reentrant = False, True

    def __call__(self, hidden, **kwargs):
        if self.always or self.gradient_checkpointing:
            return checkpoint(partial(super().__call__, **kwargs), hidden, use_reentrant=self.reentrant)
        return super().__call__(hidden, **kwargs)


def enclosed(always=False, reentrant=True):
    model = llama()
    for layer in model.model.layers:
        layer.__class__, layer.always, layer.reentrant = Enclosed, always, reentrant
    if not always:
        model.gradient_checkpointing_enable()
    return model


class Fused(transformers.LlamaForCausalLM):
    """Like a kernel that fuses the head with the loss, it gives no logits. It also takes no fp32."""

    def forward(self, **batch):
        assert torch.is_autocast_enabled(self.device.type), "this kernel takes only 16-bit inputs"
        return transformers.modeling_outputs.CausalLMOutput(loss=super().forward(**batch).loss)


@pytest.mark.filterwarnings("ignore")
@on_ranks(2, timeout=240)
def test_a_stage_gets_its_gradient_or_the_step_raises():
    assert_trains_alike(enclosed, schedule="zb1p")
    assert_trains_alike(partial(enclosed, always=True, reentrant=False), schedule="zbv")
    assert_refused(split(enclosed(always=True)), micro_batches(4), "would get no gradient")
    frozen = enclosed(always=True)
    frozen.enable_input_require_grads()
    for module in (frozen.model.embed_tokens, *frozen.model.layers[:3]):
        module.requires_grad_(False)
    assert_refused(split(frozen, partition=[2, 2]), micro_batches(4), r"layers\.3 would get no gradient")

    (model := llama()).model.norm.register_forward_pre_hook(lambda _, args: args[0].detach())
    assert_refused(split(model), micro_batches(4), "Stage 0 has parameters to train")
    engine = split(llama())
    engine.module.compute_loss = lambda model, batch: 0 * model(**batch).loss.detach().requires_grad_()
    assert engine.train_batch(iter(micro_batches(4))) == 0

    with case("a fused loss under autocast, and a micro-batch with no targets"):
        (model := llama()).__class__ = Fused
        autocast = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
        assert_trains_alike(llama, autocast, first_without_targets, tolerance=0.05, model=model)


@pytest.mark.slow
@pytest.mark.any_device
@on_ranks(4)
def test_dropout_masks_are_independent_although_all_ranks_are_seeded_alike():
    masks = []

    def drop(module, args, output):
        masks.append((kept := F.dropout(torch.ones_like(output))).cpu().numpy().tobytes())
        return output * kept

    def run(steps):
        masks.clear()
        torch.manual_seed(5)
        for _ in range(steps):
            engine.train_batch(iter(micro_batches(1) * MICRO_BATCHES))
        return list(masks), torch.rand(1).item()

    model = llama()
    handles = [layer.mlp.register_forward_hook(drop) for layer in model.model.layers]
    engine = split(model, schedule="zbv")
    first = run(2)
    drawn, next_numbers = zip(*everyones(first), strict=True)
    assert len({mask for own in drawn for mask in own}) == 2 * MICRO_BATCHES * 4 * 2
    assert len(set(next_numbers)) == 1 and run(2) == first
    for handle in handles:
        handle.remove()
    assert run(1) == run(0)  # a step that draws nothing leaves the generator alone
