"""Each suite on real ranks, with tiny settings. Times are only checked to be there."""

import json

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks import BenchmarkError, Skipped, resume, soak, step_hook, weights
from benchmarks.launch.rank import setting
from benchmarks.meters import Footprint, metered, settle
from benchmarks.pipeline import compare, contenders, depth, hugging_face, memory, speed, workloads, zero
from benchmarks.report import plots, tables
from tests.harness import device, on_ranks, run_ranks
from tests.pipe.trial import require_exact_stock, skipped_where_lacking
from zero_ext import PipelineEngine, comm, hf

WASTE = 10**8


def as_result(suite, rows):
    comm.select_device(None)  # as the command's ranks do
    result = {"status": "done", "reason": None, "quick": False, "setting": setting(emulated=True), "notes": []}
    result["rows"] = list(rows)
    return json.loads(json.dumps(result))


def assert_reported(folder, suites):
    assert "emulated" in tables.page(suites)
    plots.draw(folder, suites)
    assert all((folder / f"{name}.png").stat().st_size for name in suites)


def named(result, field, workload):
    return {row["contender"]: row[field] for row in result["rows"] if row["workload"] == workload}


def speed_and_memory():
    require_exact_stock()
    speed.QUICK = speed.LARGE_ON_GPU = speed.TINY
    memory.MODELS, memory.QUICK_LENGTH = [workloads.large_activations], 8
    return {
        "speed": as_result("speed", speed.run(quick=True, rounds=2)),
        "memory": as_result("memory", memory.run(quick=True, micro_batches=4, schedules=["1f1b"])),
    }


@pytest.mark.slow
@pytest.mark.any_device
def test_speed_and_memory(tmp_path):
    suites = run_ranks(2, speed_and_memory)
    assert suites[0]["speed"]["rows"] == suites[1]["speed"]["rows"]
    timed, counted = suites[0].values()
    losses = named(timed, "losses", "large layers")
    assert {"stock 1f1b", "torch zbv", "zero_ext 1f1b", "zero_ext v_half, overlap", "limit"} <= set(losses)
    assert all(row["ms_quartiles"][0] <= row["ms"] <= row["ms_quartiles"][1] for row in timed["rows"])
    assert all(low <= row["time_ratio"] <= high for row in timed["rows"] for low, high in [row["time_ratio_quartiles"]])
    peaks, held = (named(counted, field, "large activations") for field in ("peak_bytes", "held_bytes"))
    assert peaks["zero_ext 1f1b"] < min(peaks["stock 1f1b"], peaks["torch 1f1b"])
    assert held["zero_ext 1f1b"] < 10_000 < held["stock 1f1b"]
    assert max(row.get("tenfold_ratio", 0) for row in counted["rows"]) == pytest.approx(1, abs=0.05)
    assert_reported(tmp_path, suites[0])
    assert (tmp_path / "pipeline.png").exists()


@on_ranks(2)
def test_a_wrong_update_stops_the_comparison_before_any_timing():
    def build(contender, workload, *rest, **options):
        rate = workload.learning_rate / (1 if contender.engine == "stock" else 2)
        return contenders.build(contender, workload._replace(learning_rate=rate), *rest, **options)

    compare.take_turns = None
    with pytest.raises(BenchmarkError, match="losses disagree: zero_ext 1f1b"):
        compare.speed(workloads.equal_layers("", *speed.TINY), [contenders.BASELINE, speed.PLAIN], 4, 2, True, build)


@on_ranks(2)
def test_what_cannot_run_is_left_out_by_name():
    notes = []
    contenders.events.tell = lambda kind, text: notes.append(text) if kind == "notes" else None
    depth.LENGTH = 4
    rows = depth.run(quick=True, micro_batches=3, schedules=["interleaved", "zb1p"])
    assert [row["schedule"] for row in rows] == ["1f1b", "zb1p"]
    assert len(notes) == 1 and "zero_ext interleaved is left out" in notes[0] and "multiple of 2" in notes[0]
    with pytest.raises(Skipped, match="4 or more"):
        next(zero.run(quick=True))


@pytest.mark.any_device
@on_ranks(1)
def test_the_meter_counts_peak_and_held_bytes():
    with metered() as meter:
        kept = torch.ones(1024, device=device())
        torch.ones(4096, device=device())
        assert (meter.peak, meter.live) == (5 * kept.nbytes, kept.nbytes)


@pytest.mark.any_device
@on_ranks(1)
def test_the_meter_counts_nothing_for_the_weights_of_other_stages():
    with metered() as meter:
        own, absent = torch.ones(1024, device=device()), torch.empty(2**20, device="meta")
        assert meter.peak == meter.live == own.nbytes < absent.untyped_storage().nbytes()


@on_ranks(2)
def test_one_meter_is_right_for_what_zero_and_fsdp_do():
    unit = 2**20

    def peak_of(action):
        return footprint.peak_of(action) / unit

    earlier, footprint = torch.empty(unit), Footprint()
    held = [torch.zeros(unit, dtype=torch.uint8)]

    def replace():
        held.clear()
        held.append(torch.zeros(2 * unit, dtype=torch.uint8))

    def leave_to_gloo():
        for _ in range(5):
            dist.all_reduce(torch.zeros(unit, dtype=torch.uint8), async_op=True)
            settle()

    assert peak_of(earlier.zero_) == 1
    assert peak_of(replace) == 2
    assert 3 <= peak_of(leave_to_gloo) < 4.1  # a thread may be late with one buffer, but not with all five

    footprint = Footprint()
    layer = fully_shard(torch.nn.Linear(512, 512, bias=False), mesh=init_device_mesh("cpu", (2,)))
    layer.unshard()
    whole = layer.weight.detach()
    layer.reshard()
    assert peak_of(lambda: torch.zeros_like(layer.weight)) == pytest.approx(1, abs=0.01)  # two shards

    def grow_in_place():
        whole.untyped_storage().resize_(unit)
        whole.zero_()
        whole.untyped_storage().resize_(0)
        torch.zeros(unit, dtype=torch.uint8)

    assert peak_of(grow_in_place) == pytest.approx(1.5, abs=0.01)
    assert peak_of(layer.unshard) >= 2.5  # the shard, the buffer that it is gathered in, and the whole weight


def sharded_pipelines():
    zero.QUICK_SIZE = zero.SIZE_ON_GPU = (64, 2)
    wanted = ("zero_ext ZeRO-0", "zero_ext ZeRO-3", "zero_ext ZeRO-3, reduce step", "torch with FSDP2")
    zero.FIELD = {name: zero.FIELD[name] for name in wanted}
    with skipped_where_lacking():
        return as_result("zero", zero.run(quick=True, rounds=2, micro_batches=2))


@pytest.mark.slow
@pytest.mark.any_device
def test_zero_stages(tmp_path):
    result = run_ranks(4, sharded_pipelines)[0]
    state = named(result, "state_bytes", "fp32")
    size = 4 * sum(parameter.nbytes for parameter in workloads.Transformer(64).parameters())
    assert state["zero_ext ZeRO-0"] == pytest.approx(4 * size, rel=0.05)  # with gradients and Adam's two moments
    assert 2 * size <= state["zero_ext ZeRO-3"] < 0.7 * state["zero_ext ZeRO-0"]
    assert 2 * size <= state["torch with FSDP2"] < state["zero_ext ZeRO-0"]
    assert_reported(tmp_path, {"zero": result})


def from_folder(folder):
    with pytest.raises(Skipped, match=r"The model .*missing cannot be loaded"):
        next(hugging_face.run(quick=True, model=f"{folder}/missing"))
    import transformers

    if dist.get_rank() == 0:
        config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2)
        transformers.GPT2LMHeadModel(config).save_pretrained(f"{folder}/$gpt^$")
    dist.barrier()
    return as_result("hugging_face", hugging_face.run(quick=True, model=f"{folder}/$gpt^$"))


@pytest.mark.slow
def test_a_hugging_face_model(tmp_path):
    pytest.importorskip("transformers")
    result = run_ranks(2, from_folder, str(tmp_path))[0]
    assert [row["contender"] for row in result["rows"]] == [
        "stock ZeRO-3",
        "stock ZeRO-1",
        "zero_ext ring",
        "zero_ext 1f1b",
    ]
    assert all(row["losses"][1] < row["losses"][0] and row["peak_bytes"] and row["ms"] for row in result["rows"])
    assert_reported(tmp_path, {"hugging_face": result})


def wasteful(function, applies=lambda *_: True):
    def call(*args, **kwargs):
        if applies(*args):
            torch.ones(WASTE, dtype=torch.uint8, device="cpu")
        return function(*args, **kwargs)

    return call


def host_memory():
    resume.QUICK_WIDTH, weights.QUICK_LAYERS_PER_RANK, weights.FILE_BYTES = 16, 1, WASTE // 2
    weights.SIZES = {"hidden_size": 24, "intermediate_size": 24, "vocab_size": 64, "num_attention_heads": 2}
    hf.save_pretrained = wasteful(hf.save_pretrained, lambda engine, *_: isinstance(engine, PipelineEngine))
    PipelineEngine.load_checkpoint = wasteful(PipelineEngine.load_checkpoint)
    return {"weights": as_result("weights", weights.run(quick=True)), "resume": as_result("resume", resume.run(True))}


@pytest.mark.slow
def test_loading_saving_and_resuming_show_the_memory_that_a_pipeline_was_made_to_waste():
    suites = run_ranks(2, host_memory)[0]
    saved, resumed = suites.values()
    files = [named(saved, "units", f"save from {source}")["zero_ext"] for source in ("ZeRO-3", "a pipeline")]
    assert files[0] <= 1.25 < files[1]
    shares = [named(saved, "unit_bytes", f"load bfloat16 files as {dtype}") for dtype in ("float32", "bfloat16")]
    assert shares[0]["zero_ext"] == pytest.approx(2 * shares[1]["zero_ext"], rel=0.01)

    wasted = [row["contender"] for row in resumed["rows"] if row["peak_bytes"] > 0.9 * WASTE]
    assert wasted == ["resumed as 2x1 ZeRO-0", "resumed as 1x2 ZeRO-3"]
    assert named(resumed, "state_bytes", "2x1 ZeRO-1")["exported"] == resume.LAYERS * (16 * 16 + 16) * 4
    assert "resumed as 2x1 ZeRO-0" in tables.page(suites)


def hook_rows():
    step_hook.DEPTH, step_hook.WARM_UP_STEPS, step_hook.TIMED_STEPS = 1, 1, 1
    return as_result("step_hook", step_hook.run(quick=True))


@pytest.mark.slow
def test_the_step_hook(tmp_path):
    result = run_ranks(1, hook_rows)[0]
    clears = {row["contender"]: row["clears_per_step"] for row in result["rows"]}
    assert (clears["never"], clears["every step"]) == (0, 1)
    assert_reported(tmp_path, {"step_hook": result})


def soaked(leaky):
    if leaky:
        kept, make = [], soak.batch
        soak.batch = lambda length: kept.append(make(length)) or kept[-1]
    return as_result("soak", soak.run(quick=True, steps=3 if leaky else 30))


@pytest.mark.slow
@pytest.mark.any_device
def test_a_short_soak_holds_no_more_at_its_end(tmp_path):
    result = run_ranks(2, soaked, leaky=False)[0]
    assert [row["workload"] for row in result["rows"]] == ["ZeRO-3", "pipeline", "Transformers"]
    for row in result["rows"]:
        assert (row["steps"], row["failures"], row["loads"], row["live_growth_bytes"]) == (30, 6, 3, 0)
        assert row["losses"][1] < row["losses"][0]
    assert_reported(tmp_path, {"soak": result})


@pytest.mark.slow
def test_the_soak_sees_a_leak():
    rows = run_ranks(2, soaked, leaky=True)[0]["rows"]
    assert [row["live_growth_bytes"] > 0 for row in rows] == [True] * 3
