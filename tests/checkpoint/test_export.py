"""``zero-ext export``. The other checkpoint tests compare what it writes with an unsplit model, in every layout."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import zero_ext
from benchmarks.meters import resident_peak
from tests.checkpoint.test_released import FOLDER
from tests.harness import on_ranks
from zero_ext import cli
from zero_ext.checkpoint.saved.files import Files


def test_released_checkpoints_of_one_run_give_the_same_model(tmp_path, capsys):
    assert cli.main(["export", str(FOLDER / "zero0_interleaved"), str(tmp_path / "whole")]) == 0
    options = ["--tag", "zero3", "--dtype", "bfloat16", "--max-shard-size", "64"]
    assert cli.main(["export", str(FOLDER), str(tmp_path / "cut"), *options]) == 0
    assert "Wrote 5 tensors" in capsys.readouterr().out
    whole, files = load_file(tmp_path / "whole/model.safetensors"), list(tmp_path.glob("cut/*.safetensors"))
    cut = {name: tensor for file in files for name, tensor in load_file(file).items()}
    assert len(files) > 1 and (tmp_path / "cut/model.safetensors.index.json").exists()
    assert cut.pop("tied_modules.words.weight").equal(cut["0.weight"])
    torch.testing.assert_close(cut, {name: tensor.bfloat16() for name, tensor in whole.items()})


class Runs:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False])
def test_the_client_state_is_not_rebuilt(tmp_path, capsys, zipped):
    header = {"module": {"weight": torch.arange(3.0), "_extra_state": "text"}, "callback": Runs(tmp_path / "made")}
    torch.save(header, tmp_path / "mp_rank_00_model_states.pt", _use_new_zipfile_serialization=zipped)
    assert cli.main(["export", str(tmp_path), str(tmp_path / "out")]) == 0
    assert load_file(tmp_path / "out/model.safetensors")["weight"].tolist() == [0, 1, 2]
    assert "_extra_state" in capsys.readouterr().err and not (tmp_path / "made").exists()


def test_bad_input_is_named_and_nothing_is_written(tmp_path, capsys):
    damaged = tmp_path / "damaged"
    damaged.mkdir()
    for file in (FOLDER / "zero3").iterdir():
        if file.name != "zero_pp_rank_1_mp_rank_01_optim_states.pt":
            (damaged / file.name).write_bytes(file.read_bytes())
    cases = {
        "cannot list": [tmp_path / "absent"],
        "holds no DeepSpeed checkpoint": [FOLDER],
        "zero_pp_rank_1_mp_rank_01_optim_states.pt": [damaged],
        "'lots' is not valid": [FOLDER / "zero1", "--max-shard-size", "lots"],
    }
    for message, (source, *options) in cases.items():
        assert cli.main(["export", str(source), str(tmp_path / "out"), *options]) == 1
        assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@on_ranks(2)
def test_memory_is_bounded_and_a_rank_opens_only_the_shards_that_it_needs():
    def start(zero):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(48)))
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": {"stage": zero, "reduce_bucket_size": 10**6},
        }
        return zero_ext.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)[0]

    model_bytes, engine = 48 * 2**20, start(1)
    engine.backward(engine(torch.ones(1, 512)).sum())
    engine.step()
    engine.save_checkpoint("saved")
    assert resident_peak(lambda: cli.main(["export", "saved", f"out{dist.get_rank()}"]))[0] < 0.4 * model_bytes

    engine = start(3)  # it has its weights and masters already, and gains half of two moments
    assert resident_peak(lambda: engine.load_checkpoint("saved"))[0] < 1.5 * model_bytes

    opened, stock = set(), Files.open
    Files.open = lambda files, name: opened.add(name) or stock(files, name)
    start(2).load_checkpoint("saved", load_optimizer_states=False)
    assert opened == {"mp_rank_00_model_states.pt", f"zero_pp_rank_{dist.get_rank()}_mp_rank_00_optim_states.pt"}
