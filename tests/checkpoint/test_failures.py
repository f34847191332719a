"""A save or load that fails anywhere raises everywhere, and loses nothing."""

import contextlib
import copy
import multiprocessing.util
import os
import resource
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.checkpoint.runs import Run, model, nadam
from tests.harness import on_ranks
from zero_ext import CheckpointError, comm

LAYOUTS = [{"stages": 2}, {"stages": 1, "zero": 3}, {"zero": 1}, {"zero": 3}]


@contextlib.contextmanager
def full_disk_on(rank):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if dist.get_rank() == rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, resource.RLIM_INFINITY))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def contents(folder):
    dist.barrier()
    found = {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
    dist.barrier()
    return found


@contextlib.contextmanager
def changed_by_rank_0(path, change):
    before = Path(path).read_bytes()
    dist.barrier()
    if dist.get_rank() == 0:
        change(Path(path))
    dist.barrier()
    yield
    if dist.get_rank() == 0:
        Path(path).write_bytes(before)
    dist.barrier()


def refused(run, message, folder="saved", **options):
    """On every rank, and with the engine as it was."""
    engine = run.engine

    def state():
        moments = [dict(values) for values in engine.basic_optimizer.state.values()]
        return copy.deepcopy([run.weights(), moments, engine.get_lr(), engine.global_steps])

    before = state()
    with pytest.raises(CheckpointError, match=message):
        engine.load_checkpoint(folder, **options)
    torch.testing.assert_close(state(), before, atol=0, rtol=0)


@pytest.mark.quick
@on_ranks(2)
def test_a_full_disk_on_one_rank():
    for number, layout in enumerate(LAYOUTS):
        folder, run = f"saved{number}", Run(seed=0, **layout)
        run.engine.save_checkpoint(folder, "good")
        before = contents(folder)
        run.step()
        for tag in ("new", "good"):
            with pytest.raises(CheckpointError, match=rf"On rank 1: cannot write {folder}/{tag}/\S+\.pt "):
                with full_disk_on(1):
                    run.engine.save_checkpoint(folder, tag)
            assert contents(folder) == before
        run.engine.save_checkpoint(folder, "new")
        assert Path(folder, "latest").read_text() == "new"
        assert Path(folder, "zero_to_fp32.py").exists() == ("stages" not in layout)


@on_ranks(2)
def test_other_failures_of_a_save():
    run = Run(zero=3, sharding={"stage3_gather_16bit_weights_on_model_save": True})
    with pytest.raises(CheckpointError, match="On rank 1: cannot write .*pickle"):
        run.engine.save_checkpoint("saved", client_state={"callback": (lambda: 0) if dist.get_rank() else None})
    Path("file").touch()
    with pytest.raises(CheckpointError, match="On rank 0.*file/saved"):
        run.engine.save_checkpoint("file/saved")
    Path("blocked/latest").mkdir(parents=True, exist_ok=True)
    with pytest.raises(CheckpointError, match="(?s)files are complete.*On rank 0: cannot write blocked/latest"):
        run.engine.save_checkpoint("blocked")
    with pytest.raises(CheckpointError, match="On rank 0: cannot write model/pytorch_model.bin"), full_disk_on(0):
        run.engine.save_16bit_model("model")
    assert not [path for path in contents(".") if path.parts[0] in ("saved", "model") and path.suffix != ".py"]
    assert run.engine.save_16bit_model("model") and os.path.exists("model/pytorch_model.bin")


@pytest.mark.quick
@on_ranks(2)
def test_a_damaged_file_that_one_rank_needs():
    cases = [
        ({"stages": 2}, {"stages": 2}, "layer_05-model_states.pt"),
        ({"zero": 2}, {"zero": 2}, "zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ({"stages": 2, "zero": 1}, {"zero": 3}, "zero_pp_rank_0_mp_rank_01_optim_states.pt"),
    ]
    for saver, loader, name in cases:
        (run := Run(seed=0, **saver)).step()
        run.engine.save_checkpoint("saved", "tag")
        run, path = Run(**loader), f"saved/tag/{name}"
        with changed_by_rank_0(path, lambda file: file.write_bytes(file.read_bytes()[:300])):
            refused(run, rf"rank 1: cannot read {path}")
        with changed_by_rank_0(path, Path.unlink):
            refused(run, rf"{name}|lacks 5\.weight")
        run.engine.load_checkpoint("saved")
    refused(run, "cannot list saved/other", tag="other")
    assert run.engine.load_checkpoint("elsewhere") == (None, None)
    refused(run, "tag on rank 0, no such file on rank 1", "elsewhere" if dist.get_rank() else "saved")


def changed(change):
    def build(seed):
        change(layers := model(seed))
        return layers

    return build


def one_group(groups):
    return nadam([{"params": [parameter for group in groups for parameter in group["params"]]}])


@on_ranks(2)
def test_what_cannot_be_matched():
    (run := Run(2, seed=0)).step()
    run.engine.save_checkpoint("saved")
    wider = changed(lambda layers: layers[6].register_buffer("shift", torch.zeros(1, 5)))
    refused(Run(2, 1, model=wider), r"On rank 1: 6.shift has the shape \(5,\) there and \(1, 5\)")
    refused(Run(zero=3, model=changed(lambda layers: setattr(layers[6], "bias", None))), "lacks the saved 6.bias")
    refused(Run(zero=1, model=changed(lambda layers: layers[2].requires_grad_())), "no optimizer state for 2.")
    refused(Run(zero=2, optimizer=one_group), "groups that differ in lr")
    refused(Run(zero=2, optimizer=torch.optim.RMSprop), "is no RMSprop")
    refused(Run(zero=2), "does not work with your custom_load_fn", custom_load_fn=lambda src, dst: None)

    longer = Run(2, 3, model=changed(lambda layers: layers[5].register_parameter("new", nn.Parameter(torch.ones(1)))))
    refused(longer, "lacks 5.new")
    with pytest.warns(match="lacks 5.new") if dist.get_rank() else contextlib.nullcontext():
        longer.engine.load_checkpoint("saved", load_module_strict=False, load_optimizer_states=False)
    assert all(weight.equal(longer.weights()[name]) for name, weight in run.weights().items())

    def from_the_future(path):
        header = torch.load(path, weights_only=False)
        header["pipeline_stage_index"]["version"] = 2
        torch.save(header, path)

    with changed_by_rank_0("saved/global_step1/mp_rank_01_model_states.pt", from_the_future):
        refused(Run(2), "version 2. Upgrade")


@on_ranks(2)
def test_state_that_is_not_kept_for_each_element():
    """Adafactor's factored moments move with their parameter, but cannot be cut. Step counts must agree to merge."""
    (run := Run(2, seed=0, optimizer=torch.optim.Adafactor)).step()
    run.engine.save_checkpoint("saved")
    expected = [run.step(), run.step()]
    refused(Run(zero=1, optimizer=torch.optim.Adafactor), "row_var of .* cannot be cut")
    (moved := Run(optimizer=torch.optim.Adafactor)).engine.load_checkpoint("saved")
    assert [moved.step(), moved.step()] == pytest.approx(expected, rel=1e-5)

    (run := Run(seed=0)).step()
    run.engine.optimizer.state[run.layers[4].bias]["step"] += 1
    run.engine.save_checkpoint("saved")
    refused(Run(zero=3), "keeps one step for")


@pytest.mark.parametrize("layout", [{"stages": 2, "zero": 1}, {"zero": 1}], ids=["pipeline", "plain"])
@on_ranks(2)
def test_the_decoupled_writer(layout):
    """It finishes before the next update, or at destroy. If its process dies, every rank hears of it."""
    os.environ.update(CROSS_RANK="0", CROSS_SIZE="1")  # as DeepSpeed's launcher sets them
    multiprocessing.set_start_method("fork", force=True)
    writer = {"type": "python", "decoupled": True, "data_parallel": "replica"}
    run = Run(seed=0, checkpoint={"writer": writer}, **layout)
    run.step()
    run.engine.save_checkpoint("saved")
    assert not os.path.exists("saved/latest")
    expected = [run.step(), run.step()]
    run.engine.save_checkpoint("at_the_end")
    run.engine.destroy()
    assert Path("at_the_end/latest").read_text() == "global_step3"

    run = Run(checkpoint={"writer": writer}, **layout)
    run.engine.load_checkpoint("saved")
    assert [run.step(), run.step()] == expected
    if dist.get_rank() == 1:
        run.engine.checkpoint_engine.ckpt_process.kill()
        run.engine.checkpoint_engine.ckpt_process.join()
    run.engine.save_checkpoint("saved")
    with pytest.raises(CheckpointError, match="On rank 1: cannot finish writing saved/global_step3/"):
        run.engine.destroy()
    assert Path("saved/latest").read_text() == "global_step1"


@on_ranks(2)
def test_the_decoupled_writer_finishes_at_exit():
    """Also when the script has destroyed its process groups, and with an engine that never saved."""
    os.environ.update(CROSS_RANK="0", CROSS_SIZE="1")
    multiprocessing.set_start_method("fork", force=True)
    writer = {"type": "python", "decoupled": True, "data_parallel": "replica"}
    options = {"seed": 0, "zero": 1, "checkpoint": {"writer": writer}}
    runs = {"plain": Run(**options), "idle": Run(**options), "pipeline": Run(2, **options)}
    for folder in ("plain", "pipeline"):
        runs[folder].engine.save_checkpoint(folder)
    assert len(multiprocessing.active_children()) >= 2 and not list(Path().glob("*/latest"))
    dist.barrier()
    dist.destroy_process_group()
    multiprocessing.util._exit_function()  # what ends a process, and waits for its children
    assert not multiprocessing.active_children() and not list(Path().rglob("*.incomplete"))
    for folder in ("plain", "pipeline"):
        assert Path(folder, "latest").read_text() == "global_step0"
        assert len(list(Path(folder).glob("*/*optim_states.pt"))) == 2


@on_ranks(2)
def test_calls_on_one_rank_alone():
    """A rank that holds the whole model loads it. What needs the other ranks raises, and the job goes on."""
    (saver := Run(seed=0)).step()
    saver.engine.save_checkpoint("saved")
    whole, sharded, pipeline = Run(zero=1), Run(zero=3), Run(2)
    comm.set_slow_rank_warning(0.8)  # so that the ranks find each other's places sooner
    comm.attendance._PATIENCE_SECONDS = 0.4
    for rank in range(2):
        if dist.get_rank() == rank:
            with pytest.warns(match="loads a checkpoint alone"):
                whole.engine.load_checkpoint("saved")
        dist.barrier()
    for call in (sharded.engine.load_checkpoint, pipeline.engine.load_checkpoint, pipeline.engine.save_16bit_model):
        if dist.get_rank() == 0:
            with pytest.raises(comm.CommError, match=f"Every rank must call engine.{call.__name__}"):
                call("saved")
        dist.barrier()
    pipeline.engine.load_checkpoint("saved")
    expected = [saver.step(), saver.step()]
    assert [pipeline.step(), pipeline.step()] == pytest.approx(expected, rel=1e-5)
    assert [whole.step(), whole.step()] == pytest.approx(expected, rel=1e-5)
