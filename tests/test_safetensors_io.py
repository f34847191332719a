import itertools
import json
import os
import shutil
import threading
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from zero_ext import ConfigError, ZeroExtError, ZeroExtWarning
from zero_ext.safetensors_io import ADAPTER, ShardedWriter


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


def save(folder, value, kind, onto_base=False):
    """The config and every tensor hold ``value``. ``kind`` is "adapter" or the number of the model's files."""
    stem, config, size = (
        (ADAPTER, "adapter_config.json", None) if kind == "adapter" else ("model", "config.json", 24 // kind)
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*moves to earlier_")
        with ShardedWriter(folder, size, stem, onto_base) as writer:
            (writer.staging / config).write_text(str(value))
            for name in "abcdef":
                writer.add(name, torch.tensor([float(value)]))


def loaded(folder):
    """The values of the model and of the adapter that Transformers would find, by its rules."""

    def whole(config, files):
        tensors = {name: tensor.item() for file in files for name, tensor in load_file(folder / file).items()}
        value = int((folder / config).read_text())
        assert tensors == dict.fromkeys("abcdef", value)
        return value

    model = adapter = None
    if (folder / "model.safetensors").is_file():
        model = whole("config.json", ["model.safetensors"])
    elif (folder / "config.json").exists():
        model = whole(
            "config.json", json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values()
        )
    if "adapter_config.json" in os.listdir(folder):
        adapter = whole("adapter_config.json", ["adapter_model.safetensors"])
    return model, adapter


def after_each_step(action):
    def watched(stock):
        def call(*args, **kwargs):
            stock(*args, **kwargs)
            action()

        return call

    return mock.patch.multiple(Path, replace=watched(Path.replace), unlink=watched(Path.unlink))


@pytest.mark.parametrize("new", [1, 2, "adapter"])
@pytest.mark.parametrize("old", [[1], [2], [3], ["adapter"], [2, "adapter"]], ids=str)
def test_the_folder_is_whole_at_every_instant_and_the_next_save_clears_up_after_a_kill(tmp_path, old, new):
    folder, copies = tmp_path / "model", []
    for kind in old:
        save(folder, 1, kind, onto_base=True)
    before, after = loaded(folder), (None, 2) if new == "adapter" else (2, None)
    with after_each_step(lambda: copies.append(shutil.copytree(folder, tmp_path / str(len(copies)), symlinks=True))):
        save(folder, 2, new)
    assert [state for state, _ in itertools.groupby(map(loaded, copies))] == [before, after]
    displaced = (before[0], None) if new == "adapter" else (None, before[1])
    assert [loaded(path) for path in folder.glob("earlier_*")] == [displaced] * any(displaced)
    for killed in copies:
        state = loaded(killed)
        with pytest.raises(KeyboardInterrupt), ShardedWriter(killed):
            raise KeyboardInterrupt
        assert loaded(killed) == state
        assert not [path for path in killed.iterdir() if path.is_symlink() or path.name.startswith(".")]


def test_writers_at_once_leave_one_whole_model(tmp_path):
    save(tmp_path, 0, 2)
    seen = []
    writers = [threading.Thread(target=save, args=(tmp_path, value, 1 + value % 3)) for value in range(1, 7)]
    publish = ShardedWriter._publish
    with mock.patch.object(ShardedWriter, "_publish", lambda self: (publish(self), seen.append(loaded(tmp_path)[0]))):
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, writers))
    assert sorted(seen) == [1, 2, 3, 4, 5, 6] and loaded(tmp_path) == (seen[-1], None)
    assert not list(tmp_path.glob(".*"))


def test_a_folder_of_links_and_a_file_system_without_links(tmp_path):
    save(tmp_path / "cache", 1, 2)
    (folder := tmp_path / "links").mkdir()
    for path in (tmp_path / "cache").iterdir():
        (folder / path.name).symlink_to(Path("..", "cache", path.name))
    save(folder, 2, 2)
    assert (loaded(folder), loaded(tmp_path / "cache")) == ((2, None), (1, None))
    with mock.patch("os.symlink", side_effect=PermissionError), pytest.warns(ZeroExtWarning, match="one by one"):
        save(folder, 3, 3)
    assert loaded(folder) == (3, None) and len(os.listdir(folder)) == 5
