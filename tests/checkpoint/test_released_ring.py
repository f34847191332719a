"""Checkpoints that the first release's ring wrote still resume, as a ring and under plain ZeRO."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.released import ring_job
from tests.harness import on_ranks

FOLDER = Path(ring_job.__file__).parent


def resumes(name, **layout):
    expected = load_file(FOLDER / name / "expected.safetensors")
    engine = ring_job.build(name, seed=1, **layout)
    assert engine.load_checkpoint(str(FOLDER), name)[1]["epoch"] == 3
    assert engine.global_steps == 2
    rounding = 1e-6 if name == "ring_qlora" else 0  # merging the adapter computes
    torch.testing.assert_close(ring_job.weights(engine), expected["saved"], rtol=0, atol=rounding)

    half = name == "ring_bf16_tied"
    torch.testing.assert_close(ring_job.train(engine, 3), expected["losses"], rtol=1e-2 if half else 1e-4, atol=0)
    update = expected["trained"].float() - expected["saved"].float()
    error = ring_job.weights(engine).float() - expected["trained"].float()
    assert error.norm() < (0.1 if half else 1e-3) * update.norm(), (name, layout, error.norm() / update.norm())
    engine.destroy()


@pytest.mark.any_device
@on_ranks(2)
def test_bf16_with_a_tied_embedding():
    resumes("ring_bf16_tied")
    resumes("ring_bf16_tied", stages=None)
    resumes("ring_bf16_tied", stages=None, zero=1)


@on_ranks(4, 2)
def test_replicas_under_zero_3():
    resumes("ring_replicas")
    resumes("ring_replicas", stages=None)
    resumes("ring_replicas", zero=2)


@on_ranks(2)
def test_four_bits_with_the_frozen_weights():
    resumes("ring_qlora")
    resumes("ring_qlora", stages=None, zero=1)
