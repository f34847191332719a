"""``zero-ext plan``: what it answers for large models."""

import json
import re
from typing import NamedTuple

import pytest
import transformers

from zero_ext import cli
from zero_ext.config.settings import parse_section
from zero_ext.config.sizes import parse_bytes


def shape(kind, words, layers, width, heads, key_heads, **more):
    sizes = {"vocab_size": words, "num_hidden_layers": layers, "hidden_size": width, "max_position_embeddings": 8192}
    return transformers.AutoConfig.for_model(
        kind, num_attention_heads=heads, num_key_value_heads=key_heads, **sizes, **more
    )


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128}
MODELS = {
    "8B": shape("llama", 128256, 32, 4096, 32, 8, intermediate_size=14336),
    "70B": shape("llama", 128256, 80, 8192, 64, 8, intermediate_size=28672),
    "32B": shape("qwen2", 152064, 64, 5120, 40, 8, intermediate_size=27648),
    "30B-A3B": shape("qwen3_moe", 151936, 48, 2048, 32, 4, **EXPERTS),
}


class Row(NamedTuple):
    savings: str
    stages: str
    zero: str
    peak: str
    on_host: str
    fits: str
    sent: str
    figure: str


class Printed(NamedTuple):
    status: int
    text: str
    config: dict | None
    rows: dict[tuple[str, str], Row]  # by the way and its stages

    @property
    def pipeline(self):
        return parse_section(self.config["zero_ext"]).pipeline


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(line):
        name, *words = line.split()
        if name in MODELS:
            MODELS[name].save_pretrained(tmp_path / name)
        status = cli.main(["plan", str(tmp_path / name), *words])
        output = capsys.readouterr()
        lines = output.out.splitlines()
        configs = [json.loads(line) for line in lines if line.startswith("{")]
        assert len(configs) == (status == 0)
        cells = [re.split(r"\s{2,}", line) for line in lines if re.match("pipeline,|ring|stock", line)]
        rows = {(re.sub("(?<=pipeline),.*", "", way), rest[1]): Row(*rest) for way, *rest in cells}
        return Printed(status, output.out + output.err, configs[0] if configs else None, rows)

    return plan


def test_it_recommends_one_line_and_says_what_it_assumes(plan):
    for link, move in ("200GB", "weights"), ("3GB", "activations"):
        printed = plan(f"8B --ranks 8 --memory 76GiB --tokens 4096 --link {link} --tflops 300")
        assert f"{link[:-2]} GB/s between ranks" in printed.text and "300 TFLOP/s" in printed.text
        assert {("ring, weights", "8"), ("ring, activations", "8"), ("stock ZeRO-2", "-")} < printed.rows.keys()
        by_move = {each: float(printed.rows[f"ring, {each}", "8"].figure) for each in ("weights", "activations")}
        assert min(by_move, key=by_move.get) == move
        if move == "weights":
            assert printed.config["zero_ext"]["pipeline"] == {"stages": "auto", "memory_budget": 76 * 2**30}
            assert "The script needs no change" in printed.text and "32 sequences a step" in printed.text


def test_a_pipeline_comes_with_its_partition_and_its_trainer(plan):
    printed = plan("70B --ranks 64 --memory 80GB --stages 8 --tokens 4096 --link 1GB")
    assert "70.55 billion" in printed.text and "Use zero_ext.hf.Trainer" in printed.text
    assert sum(printed.pipeline.partition) == 80 and printed.config["gradient_accumulation_steps"] == "auto"
    assert "gradient_accumulation_steps=4," in printed.text and "write 1 and 32" in printed.text


def test_qlora_of_70b_fits_one_small_card_by_streaming(plan):
    printed = plan("70B --ranks 1 --memory 22GiB --lora 16 --bits 4 --tokens 4096")
    ring = printed.rows["ring", "1"]
    assert ring.fits == "yes" and "streaming" in ring.savings and printed.rows["stock ZeRO-3", "-"].fits == "no"
    assert "207.1 million" in printed.text and "zero_ext.hf.from_pretrained" in printed.text
    streamed = int(re.search(r"(\d+) of a rank's 80 layers are streamed", printed.text).group(1))
    layer = 856e6 * 0.516
    assert (80 - streamed) * layer < 22 * 2**30 and streamed * layer < parse_bytes(ring.on_host)
    hidden_from = int(re.search(r"uploads from ([\d,]+) tokens", printed.text).group(1).replace(",", ""))
    assert 2 * hidden_from * 856e6 / 400e12 == pytest.approx(streamed / 80 * layer / 20e9, rel=0.02)


def test_all_of_32b_trains_on_eight_small_cards(plan):
    printed = plan("32B --ranks 8 --memory 22GiB --tokens 4096")
    ring = printed.rows["ring, activations", "8"]
    assert ring.fits == "yes" and 12 < 8 * parse_bytes(ring.on_host) / 32.76e9 <= 18
    assert printed.pipeline.stages == "auto" and "the optimizer's state" in printed.text


def test_qlora_of_a_model_with_experts_fits_two_small_cards_without_streaming(plan):
    job = "30B-A3B --ranks 2 --memory 22GiB --tokens 4096 --lora 16"
    for more, trained in ("--freeze-experts", "13.4"), ("", "994.8"):
        printed = plan(f"{job} --bits 4 {more}")
        assert "a token uses 3.35 billion" in printed.text and f"trains {trained} million" in printed.text
        ring = printed.rows["ring, activations", "2"]
        assert (ring.fits, ring.on_host) == ("yes", "-")
    assert "streaming" in plan(job).rows["ring, activations", "2"].savings
    assert "to 4 bits, and not to 8" in plan(f"{job} --bits 8").text


def test_the_remedies_that_it_names_work(plan):
    job = "8B --ranks 2 --memory 8GB --host-memory 16GB --tokens 2048"
    printed = plan(job)
    remedies = re.findall("^- (.*)", printed.text, re.MULTILINE)
    assert printed.status == 1 and {"--host-memory", "--lora", "--ranks"} <= {line.split()[0] for line in remedies}
    assert [plan(f"{job} {remedy}").status for remedy in remedies] == [0] * len(remedies)


def test_the_longest_row(plan):
    job = "70B --ranks 4 --stages 4 --memory 24GB --lora 16 --bits 4 --reference"
    printed = plan(job)
    assert "only 8,192 positions" in printed.text and ("pipeline", "4") not in printed.rows
    longest = int(printed.rows["ring, activations", "4"].figure.replace(",", ""))
    fits = [plan(f"{job} --tokens {n}").rows["ring, activations", "4"].fits for n in (longest, int(1.07 * longest))]
    assert fits == ["yes", "no"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("8B --bits 4", "Give --lora"),
        ("8B --freeze-experts", "Give --lora"),
        ("8B --lora 8 --freeze-experts", "keeps no experts"),
        ("8B --offload-optimizer --zero 0", "a ZeRO stage of 1"),
        ("no/config.json", "cannot build a language model"),
    ],
)
def test_bad_options(plan, line, message):
    assert message in plan(f"{line} --ranks 4 --memory 80GB").text
