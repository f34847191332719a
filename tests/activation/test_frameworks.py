"""A plain Accelerate loop and the Trainer get the plugin from the config alone, and train as on stock."""

import os

import pytest
import torch

import zero_ext
from tests.harness import run_ranks
from zero_ext import activation

pytest.importorskip("transformers")
SECTION = {"zero_ext": {"cache": {"every": 2}}}


def prepare(section):
    from accelerate import PartialState
    from transformers import GPT2Config, GPT2LMHeadModel

    activation.arm()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")  # on CPU, Accelerate would pick no backend
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(40, (32, 8))]
    sharding = {"stage": 3, "reduce_bucket_size": 2000, "stage3_gather_16bit_weights_on_model_save": True}
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 1.0}
    return model, samples, {**config, "zero_optimization": sharding, **section}


def clears(engine, section):
    return zero_ext.memory_stats(engine)["cache_clears"] if section else None


def accelerate_loop(section):
    from accelerate import Accelerator, DeepSpeedPlugin

    model, samples, config = prepare(section)
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config), gradient_accumulation_steps=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(samples, 2))

    def epoch():
        losses = []
        for batch in loader:
            with accelerator.accumulate(model):
                losses.append((loss := model(**batch).loss).item())
                accelerator.backward(loss)
                optimizer.step()
        return losses

    first = epoch()
    accelerator.save_state("saved")
    second = epoch()
    accelerator.load_state("saved")
    assert epoch() == second
    return first + second, clears(model, section)


def trainer_run(section, folder, checkpoint=None):
    from transformers import Trainer, TrainingArguments

    model, samples, config = prepare(section)
    arguments = TrainingArguments(
        output_dir=str(folder),
        deepspeed=config,
        accelerator_config={"use_configured_state": True},
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        dataloader_pin_memory=False,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model=model, args=arguments, train_dataset=samples)
    trainer.train(resume_from_checkpoint=checkpoint)
    return [log["loss"] for log in trainer.state.log_history if "loss" in log], clears(trainer.model_wrapped, section)


@pytest.mark.slow
def test_an_accelerate_loop_trains_as_on_stock_and_resumes():
    (stock, _), (ours, cleared) = (run_ranks(2, accelerate_loop, section)[0] for section in ({}, SECTION))
    assert len(ours) == 16 and ours == stock and cleared == 6


@pytest.mark.slow
def test_the_trainer_trains_as_on_stock_and_resumes(tmp_path):
    stock, _ = run_ranks(2, trainer_run, {}, tmp_path / "stock")[0]
    assert len(stock) == 4 and run_ranks(2, trainer_run, SECTION, tmp_path / "ours")[0] == (stock, 2)
    resumed, _ = run_ranks(2, trainer_run, SECTION, tmp_path / "resumed", str(tmp_path / "ours" / "checkpoint-2"))[0]
    assert resumed == pytest.approx(stock, rel=1e-5)
