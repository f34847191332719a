"""An ordinary loop of engine(...), engine.backward and engine.step, against the whole model on every rank."""

import argparse
import json
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

import zero_ext
from tests.harness import on_ranks
from tests.hf.pretrained import with_lora
from tests.hf.ring.support import (
    ACCUMULATION,
    USUAL,
    assert_trains_alike,
    assert_trains_alike_both_ways,
    config_for,
    own_batches,
    ring,
    step_ring,
    weights_of,
)
from tests.hf.split.support import case, everyones, sgd, zero
from tests.hf.split.test_architectures import VARIED, llava, packed_rows, qwen3_vl, with_images
from tests.hf.split.tiny_models import WIDTH, WORDS, micro_batches, tiny
from zero_ext.patching import overridden
from zero_ext.pipe.chunked_loss.lazy_logits import LazyLogits

llama = partial(tiny, "llama")


def adam(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01, eps=1e-3, weight_decay=0.5)


def checkpointed(make, reentrant=False):
    (model := make()).gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": WIDTH, "d_kv": 16, "d_ff": 40, "num_layers": 3, "num_heads": 3, "vocab_size": WORDS}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes)).train()


def recurrent_gemma():
    """Its recurrent state is in attributes of its layers, and not in the cache."""
    return tiny("recurrent_gemma", final_w_init_variance_scale=1.0, w_init_variance_scale=1.0)


def with_memory():
    """Each MLP adds the mean of its last input."""

    def remember(mlp, args, output):
        last, mlp.last = getattr(mlp, "last", 0), args[0].mean((0, 1)).detach()
        return output + last

    for layer in (model := llama()).model.layers:
        layer.mlp.register_forward_hook(remember)
    return model


def classifier():
    return transformers.BertForSequenceClassification(tiny("bert", is_decoder=False).config)


def with_classes(count, seed):
    return [{**batch, "labels": batch["input_ids"][:, 0] % 2} for batch in micro_batches(count, seed)]


def two_calls(model, batch):
    """Reads whole logits, a hidden state from the middle, and the head's weight."""
    first = model(**batch, output_hidden_states=True)
    second = model(input_ids=batch["input_ids"][:, :3].flip(1), output_hidden_states=True)
    own_logits = F.linear(second.hidden_states[2], model.lm_head.weight)
    return first.loss + first.logits.logsumexp(-1).mean() + first.hidden_states[1].square().mean() + own_logits.std()


def against_reference(model, batch):
    """The adapters are off between the call and the backward pass that recomputes it."""
    loss = model(**batch).loss
    with model.disable_adapter(), torch.no_grad():
        reference = model(**batch).loss
    return (loss - reference + 1).square()


@pytest.mark.slow
@pytest.mark.any_device
@on_ranks(2, timeout=240)
def test_losses_of_any_kind_give_the_update_of_data_parallelism():
    # With ReLU, one rounding in bf16 can switch a unit off, and so change a whole row of a gradient.
    dropping = partial(tiny, "opt", dropout=0.3, attention_dropout=0.3, layerdrop=0.3, activation_function="gelu")
    cases = {
        "tied, clipped": (partial(llama, tie_word_embeddings=True), {"config": {"gradient_clipping": 0.3}}),
        "Adam, in uneven chunks": (partial(llama, depth=5), {"optimizer": adam, "partition": [2, 1, 2]}),
        "packed rows": (llama, {"data": packed_rows}),
        "two calls": (llama, {"loss_of": two_calls}),
        "dropout and LayerDrop": (dropping, {}),
        "recomputed dropout": (partial(checkpointed, dropping), {}),
        "reentrant checkpoints": (partial(checkpointed, llama, True), {}),
        "adapters off for a call": (lambda: with_lora(checkpointed(llama)), {"loss_of": against_reference}),
        "an encoder-decoder": (t5, {"steps": 1}),
        "a classifier": (classifier, {"data": with_classes}),
    }
    for name, (make, options) in cases.items():
        with case(name):
            assert_trains_alike_both_ways(make, **options)
    assert_trains_alike(llama, zero(3), optimizer=lambda model: torch.optim.Adafactor(model.parameters()))


def early_backward_passes(model, batch):
    """The first starts in the middle of the layers, the second at their end, and the caller runs a third."""
    outputs = model(**batch, output_hidden_states=True)
    states = outputs.get("hidden_states") or outputs.decoder_hidden_states
    for loss in (states[2].float().square().mean(), outputs.logits.float().logsumexp(-1).mean()):
        if isinstance(model, transformers.PreTrainedModel):
            (loss / ACCUMULATION).backward(retain_graph=True)
        else:
            model.backward(loss, retain_graph=True)
    return outputs.loss


@pytest.mark.slow
@pytest.mark.any_device
@on_ranks(2, timeout=240)
def test_a_retained_graph_takes_more_backward_passes():
    for name, make in {"plain": llama, "recomputed": partial(checkpointed, llama), "an encoder-decoder": t5}.items():
        with case(name):
            assert_trains_alike_both_ways(make, loss_of=early_backward_passes)

    engine = ring(llama(), USUAL, move="activations")
    hidden = engine.module.model(own_batches()[0]["input_ids"]).last_hidden_state
    first, second = hidden.sum(), hidden.sum()
    engine.backward(first)
    with pytest.raises(RuntimeError, match="retain_graph"):
        engine.backward(second)


@pytest.mark.slow
@on_ranks(2, timeout=240)
def test_a_dozen_architectures_and_images():
    for architecture in sorted(VARIED.keys() - {"xlm"}):
        with case(architecture):
            assert_trains_alike(partial(tiny, architecture, **VARIED[architecture]))
    for make in (qwen3_vl, llava):
        with case(make.__name__):
            assert_trains_alike(make, data=partial(with_images, make))


@pytest.mark.any_device
@on_ranks(2, timeout=240)
def test_half_precision_and_offload():
    offload = {"zero_force_ds_cpu_optimizer": False, **zero(2)}
    offload["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
    configs = {
        "bf16": ({"bf16": {"enabled": True}}, None),
        "bf16 with gradients in fp32": (USUAL | {"data_types": {"grad_accum_dtype": "fp32"}}, None),
        "fp16": (zero(1, fp16={"enabled": True, "initial_scale_power": 8}), 0.05),
        "offload": (offload, 1e-3),
    }
    for name, (config, tolerance) in configs.items():
        with case(name):
            assert_trains_alike(partial(llama, initializer_range=0.1), config, tolerance=tolerance)


@pytest.mark.slow
@on_ranks(4, timeout=400, stand_in=True)
def test_replicas_under_each_zero_stage_and_a_ring_of_four():
    tied = partial(llama, tie_word_embeddings=True)
    stages = {"activations": [(0, None), (2, None), (3, "step")], "weights": [(1, None), (3, None), (2, "step")]}
    for move, cases in stages.items():
        assert_trains_alike(tied, USUAL, move=move)
        for stage, reduce in cases:
            with case(f"ZeRO-{stage}, {reduce}, {move}"):
                assert_trains_alike(tied, zero(stage, gradient_clipping=0.3), optimizer=adam, reduce=reduce, move=move)
        assert_trains_alike(partial(llama, depth=6), stages=4, move=move)
    for depth in (1, 5):
        assert_trains_alike(partial(llama, depth=depth), USUAL, stages="auto")


@on_ranks(2)
def test_the_engine_behaves_as_a_data_parallel_one():
    first = llama()
    torch.manual_seed(dist.get_rank())
    model = type(first)(first.config)
    data = [{key: ids[0] for key, ids in batch.items()} for batch in micro_batches(1, shortest=9) * 16]
    results = zero_ext.initialize(model=model, optimizer=adam(model), training_data=data, config=config_for())
    engine, _, loader, _ = results
    assert (len(loader), engine.gradient_accumulation_steps(), engine.dp_world_size) == (4, 2, 2)
    torch.manual_seed(0)
    of_rank_0 = dict(type(model)(first.config).named_parameters())
    torch.testing.assert_close(weights_of(model), {name: of_rank_0[name].detach() for name in weights_of(model)})

    # Logits that the script keeps past the step are those of the weights before it.
    kept = []
    for batch in own_batches():
        expected = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        kept.append(((outputs := engine(**batch)).logits, expected))
        engine.backward(outputs.loss)
        assert all(weight.grad is None for weight in model.parameters())
        engine.step()
    for logits, expected in kept:
        assert isinstance(logits, LazyLogits)
        torch.testing.assert_close(logits + 0, expected)
    assert (engine.global_steps, engine.global_samples, engine.micro_steps) == (1, 8, 2)

    state = sum(value.numel() for values in engine.optimizer.state.values() for value in values.values() if value.dim())
    assert sum(everyones(state)) == 2 * first.num_parameters() and state < 1.02 * first.num_parameters()

    direct, usual = ring(llama()), ring(llama())
    step_ring(usual, own_batches())
    for batch in own_batches():
        direct(**batch).loss.backward()
        direct.step()
    torch.testing.assert_close(weights_of(direct.module), weights_of(usual.module))


@on_ranks(2)
def test_the_optimizer_may_come_in_any_form_that_initialize_takes():
    options = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.5}

    def groups(model):
        return [{"params": model.lm_head.weight, "lr": 0.03}, {"params": model.model.parameters()}]

    def with_state(model):
        for weight in model.parameters():
            weight.grad = weight.detach() / 10
        (optimizer := torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)).step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 0.1
        return optimizer

    assert_trains_alike(llama, optimizer=with_state)
    way = {"move": "activations"}  # so that the runs agree to the last bit
    expected = assert_trains_alike(llama, optimizer=lambda model: torch.optim.AdamW(groups(model), **options), **way)
    for name, section in {"a function": None, "the config's": {"type": "AdamW"}}.items():
        with case(name):
            model, config = llama(), config_for(**way)
            arguments = {"optimizer": lambda _, model=model: torch.optim.AdamW(groups(model), **options)}
            if section:
                config["optimizer"] = {**section, "params": {**options, "torch_adam": True}}
                arguments = {"model_parameters": groups(model)}
            engine = zero_ext.initialize(model=model, config=config, **arguments)[0]
            for step in range(2):
                step_ring(engine, own_batches(step))
            torch.testing.assert_close(weights_of(model), weights_of(expected.module), rtol=0, atol=0)


@on_ranks(2)
def test_a_script_may_scale_its_own_loss_and_change_the_batch_size():
    config = zero(1, fp16={"enabled": True, "initial_scale_power": 8})
    own, usual = (ring(llama(initializer_range=0.1), config) for _ in range(2))
    start, batches = weights_of(own.module), [*own_batches(0), *own_batches(1)]
    for engine in (own, usual):
        engine.set_train_batch_size(16)
        assert (engine.train_batch_size(), engine.gradient_accumulation_steps()) == (16, 4)
    step_ring(usual, batches)
    for batch in batches:
        with own.no_sync():
            own.scale(own(**batch).loss).backward()
        own.step()
    assert own.global_steps == usual.global_steps == 1
    expected = weights_of(usual.module)
    for name, weight in weights_of(own.module).items():
        update = expected[name] - start[name]
        assert (weight - start[name] - update).norm() < 0.05 * update.norm(), name
    with pytest.raises(zero_ext.ZeroExtError, match="With loss scaling"):
        for batch in batches:
            own(**batch).loss.backward()
            own.step()


@pytest.mark.any_device
@on_ranks(2)
def test_ranks_that_fail_or_disagree_all_raise_and_go_on():
    rank = dist.get_rank()

    def fail(*_):
        if rank == 1:
            raise ValueError("on purpose")

    def failing(stock, *args, **kwargs):
        fail()
        return stock(*args, **kwargs)

    def failing_later(stock, *args, **kwargs):
        (result := stock(*args, **kwargs)).register_hook(fail)
        return result

    for move in ("activations", "weights"):
        engine, (batch, _) = ring(model := llama(), USUAL, move=move), own_batches()
        layers = model.model.layers
        with pytest.raises(zero_ext.ZeroExtError, match="rank 0 in a forward .*with gradients.*rank 1 in .*without"):
            with torch.set_grad_enabled(rank == 0):
                engine(**batch)
        loss = engine(**batch).loss
        with pytest.raises(zero_ext.ZeroExtError, match="rank 0 in the backward pass.*rank 1 in a forward"):
            engine(**batch) if rank else engine.backward(loss)

        on_purpose = partial(pytest.raises, ValueError if rank else zero_ext.PipelineStepError, match="on purpose")
        for register in (layers[1].register_forward_hook, layers[2].register_full_backward_hook):
            with register(fail), on_purpose():
                engine.backward(engine(**batch).loss)
        for mlp, wrapper in ((layers[3].mlp, failing), (layers[1].mlp, failing_later)):
            with overridden(mlp, forward=partial(wrapper, mlp.forward)), on_purpose():
                engine.backward(engine(**batch).loss)

        step_ring(engine, own_batches())
        step_ring(fresh := ring(llama(), USUAL, move=move), own_batches())
        torch.testing.assert_close(weights_of(model), weights_of(fresh.module), rtol=0, atol=0)

    engine = ring(model := llama(), move="activations")
    engine(**batch)
    with pytest.raises(zero_ext.ZeroExtError, match="cannot run torch.autograd.grad"):
        torch.autograd.grad(engine(**batch).loss, model.model.embed_tokens.weight)


@on_ranks(2)
def test_a_config_that_cannot_hold_is_refused_with_the_model_as_it_was():
    def refused(message, model, config=None, **pipeline):
        with pytest.raises(zero_ext.ConfigError, match=message):
            zero_ext.initialize(model=model, optimizer=sgd(model), config=config_for(config, **pipeline))
        assert all(type(weight) is torch.nn.Parameter for weight in model.parameters())

    refused("makes 3 layers", llama(), partition=[1, 2])
    refused("only 1 layers", llama(depth=1))
    refused("does not divide", llama(), stages=3)
    refused("pipeline.layers", torch.nn.Linear(2, 2))
    refused("'blocks' is no module.*model.layers", llama(), layers=["blocks"])
    refused("NVMe", llama(), {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}})
    refused("zero_hpz_partition_size", llama(), {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 2}})

    def sharing():
        layers = (model := llama()).model.layers
        layers[1].mlp.up_proj.weight = layers[0].mlp.up_proj.weight
        return model

    engine = assert_trains_alike(sharing, {"tensor_parallel": {"autotp_size": 1}})
    with pytest.raises(zero_ext.ZeroExtError, match="Under the ring schedule, call the engine"):
        engine.train_batch(iter([]))


@on_ranks(2)
def test_tensors_that_a_layer_keeps_for_its_next_call():
    for make in (with_memory, recurrent_gemma, partial(checkpointed, recurrent_gemma)):
        assert_trains_alike(make)


@on_ranks(2)
def test_a_config_from_the_command_line_with_a_monitor_and_weights_that_are_unfrozen(tmp_path):
    monitor = {"csv_monitor": {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}}
    (path := tmp_path / f"config{dist.get_rank()}.json").write_text(json.dumps(config_for(monitor)))
    (model := llama()).model.layers.requires_grad_(False)
    args = argparse.Namespace(deepspeed_config=str(path), local_rank=dist.get_rank())
    engine = zero_ext.initialize(args=args, model=model, optimizer=sgd(model))[0]
    losses = [sum(step_ring(engine, own_batches(step))[0]) / 2 for step in range(2)]
    if dist.get_rank() == 0:
        rows = (tmp_path / "job" / "Train_Samples_train_loss.csv").read_text().split()[1:]
        assert [float(row.split(",")[1]) for row in rows] == pytest.approx(losses)
    model.requires_grad_(True)
    with pytest.raises(zero_ext.ZeroExtError, match="frozen at initialize and unfrozen later"):
        step_ring(engine, own_batches())
