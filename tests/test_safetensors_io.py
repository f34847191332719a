import json

import pytest
import torch
from safetensors.torch import load_file

from zero_ext import ConfigError, ZeroExtError
from zero_ext.safetensors_io import ShardedWriter


def write(folder, tensors, size):
    with ShardedWriter(folder, size) as writer:
        (writer.staging / "config.json").write_text("{}")
        for name, tensor in tensors.items():
            writer.add(name, tensor)


def read(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def awkward():
    return {
        "odd": torch.randn(3).bfloat16(),
        "flags": torch.tensor([True, False, True]),
        "transposed": torch.randn(20, 30).T,
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 4),
        "slice": torch.arange(900)[100:],
    }


@pytest.mark.parametrize(
    ("make", "size", "files"),
    [
        (awkward, None, 1),
        (awkward, 2500, 2),
        (lambda: {"large": torch.randn(7_000_000), "odd": torch.ones(1)}, "1GB", 1),
        (lambda: {f"{'long' * 20}{n}": torch.randn(2800) for n in range(2400)}, "1GB", 1),
    ],
    ids=["single", "sharded", "padded header", "long header"],
)
def test_the_library_reads_what_was_written(tmp_path, make, size, files):
    tensors = make()
    write(tmp_path, tensors, size)
    loaded = read(tmp_path)
    assert loaded.keys() == tensors.keys() and all(torch.equal(loaded[name], tensors[name]) for name in tensors)
    assert all(tensor.data_ptr() % tensor.itemsize == 0 for tensor in loaded.values())
    assert len(list(tmp_path.iterdir())) == 1 + files + (files > 1)
    if files > 1:
        index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
        assert all(name in load_file(tmp_path / index["weight_map"][name]) for name in tensors)


def test_an_interrupted_save_keeps_the_earlier_one_and_a_finished_one_replaces_it(tmp_path):
    old = awkward()
    write(tmp_path, old, 2500)
    before = sorted(tmp_path.iterdir())
    with pytest.raises(KeyboardInterrupt), ShardedWriter(tmp_path, 10) as writer:
        writer.add("a", torch.ones(8))
        writer.add("b", torch.ones(8))
        assert read(tmp_path).keys() == old.keys()
        raise KeyboardInterrupt
    assert sorted(tmp_path.iterdir()) == before
    write(tmp_path, {"new": torch.ones(2)}, 2500)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


def test_bad_input_is_named(tmp_path):
    with pytest.raises(ConfigError, match="max_shard_size='big'"):
        ShardedWriter(tmp_path, "big")
    with pytest.raises(ZeroExtError, match="ghost.*meta"):
        write(tmp_path, {"ghost": torch.ones(2, device="meta")}, None)
    assert not list(tmp_path.iterdir())
