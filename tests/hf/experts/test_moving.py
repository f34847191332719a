"""Experts whose weights leave their owner's device: to the caller, or to host memory."""

import pytest
import torch

from tests.harness import allocations, on_ranks
from tests.hf.experts.support import KINDS, folder_of, in_four_bits, with_lora
from tests.hf.experts.test_engines import BF16, assert_same_updates, own_batch, pair, start, step
from tests.hf.pretrained import in_files
from tests.hf.split.support import case, zero
from zero_ext import hf


@on_ranks(2, timeout=300)
def test_weights_that_move_give_pefts_update(tmp_path):
    for kind, four_bits in zip(KINDS, (False, True), strict=True):
        with case(f"{kind}, {four_bits}"):
            model, reference = pair(folder_of(tmp_path, kind), four_bits)
            assert_same_updates(engine := start(model, zero(3), move="weights"), reference, 1e-3)
            engine.destroy()


@on_ranks(2, stand_in=True, timeout=600)
def test_packed_experts_stream_from_the_host_and_resume_there(tmp_path):
    torch.compiler.set_stance("force_eager")  # bitsandbytes compiles its kernels for a device that it does not know
    sizes = {"experts": 32, "layers": 8, "spread": 0.04}
    folder = folder_of(tmp_path, KINDS[0], **sizes)
    other = folder_of(tmp_path / "other", KINDS[0], seed=1, **sizes)
    streaming = zero(3, **BF16)
    streaming["zero_optimization"]["offload_param"] = {"device": "cpu"}

    def started(base, config):
        model = with_lora(in_four_bits(base, torch.bfloat16, bnb_4bit_use_double_quant=True), r=1)
        engines = []
        held = allocations(lambda: engines.append(start(model, config))).left
        return engines[0], held

    def results(engine, name):
        losses = [step(engine) for _ in range(2)]
        tokens = engine.module.eval().generate(input_ids=own_batch()["input_ids"], max_new_tokens=2, do_sample=False)
        hf.save_pretrained(engine, tmp_path / name, merge_adapters=True)
        engine.destroy()
        return losses, tokens.cpu(), in_files(tmp_path / name)

    engine, resident = started(folder, zero(3, **BF16))
    step(engine)
    engine.save_checkpoint(tmp_path / "checkpoint")
    expected = results(engine, "resident")
    engine, streamed = started(other, streaming)
    assert streamed < 0.5 * resident, (streamed, resident)
    engine.load_checkpoint(tmp_path / "checkpoint")
    found = results(engine, "streamed")
    assert found[0] == pytest.approx(expected[0], rel=1e-4) and found[0][1] < found[0][0]
    torch.testing.assert_close(found[1:], expected[1:])
