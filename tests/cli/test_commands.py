import json
import re

import pytest

from tests.pipe.trial import require_exact_stock
from zero_ext import cli

GOOD = {"train_batch_size": 32, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4}


@pytest.fixture
def command(capsys):
    def run(*arguments):
        status = cli.main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def check(command, tmp_path):
    def run(config, *options, encoding="utf-8"):
        text = config if isinstance(config, str) else json.dumps(config)
        (path := tmp_path / "ds.json").write_bytes(text.encode(encoding))
        return command("check", path, *options)

    return run


def test_check_prints_the_effective_settings(check):
    status, out, _ = check({**GOOD, "zero_ext": {"gather": {"bucket_size": "1 KiB"}, "cache": {"every": "3"}}})
    settings = json.loads(out)["zero_ext"]
    assert (status, settings["gather"]["bucket_size"], settings["cache"]["policy"]) == (0, 1024, "interval")


def test_check_reads_a_file_as_editors_save_it(check):
    text = '{\r\n  // a comment\r\n  "train_batch_size": "auto",\r\n  "zero_ext": true,\r\n}\r\n'
    assert check(text, encoding="utf-8-sig")[0] == 0
    status, out, err = check(text, encoding="utf-16")
    assert status == 1 and '"enabled": true' in out and "DeepSpeed itself would refuse" in err and "UTF-8" in err


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({**GOOD, "zero_ext": {"cache": {"evry": 3}}}, [], "Did you mean zero_ext.cache.every"),
        ({**GOOD, "zero_optimization": {"stag": 3}}, [], "DeepSpeed itself would refuse this config: stag"),
        ({**GOOD, "train_batch_size": 30}, [], "DeepSpeed itself would refuse.*batch"),
        (GOOD, ["--replicas", 2], "DeepSpeed itself would refuse.*batch"),
        ({**GOOD, "train_batch_size": "32"}, [], "train_batch_size: .* Write 32 without the quotes"),
        ({**GOOD, "gradient_clipping": "1.0", "dump_state": "False"}, [], "(?s)gradient_clipping: .*dump_state: "),
        ({**GOOD, "optimizer": {"type": "Adam", "params": {"betas": [0.9, "9e-1"]}}}, [], r"params\.betas\[1\]: "),
        ({**GOOD, "zero_ext": {"pipeline": {"schedule": "ring"}}}, [], 'needs "stages"'),
        ({**GOOD, "zero_ext": {"pipeline": {"schedule": "ring", "stages": 2, "overlap": True}}}, [], "no effect"),
        ({"zero_ext": {}}, [], "DeepSpeed itself would refuse.*batch"),
        ('{"a": 1,\n"a": 2}', [], "'a' appears twice. DeepSpeed itself would refuse"),
        ('{"zero_ext": {\n"cache": [}}', [], "line 2"),
    ],
)
def test_check_names_the_error(check, config, options, message):
    status, _, err = check(config, *options)
    assert status == 1 and re.search(message, err)


def test_check_accepts_quoted_numbers_that_deepspeed_converts_or_ignores(check):
    assert check({**GOOD, "zero_optimization": {"stage": "3"}, "csv_monitor": {"job_name": "7"}, "run": "7"})[0] == 0


def test_check_on_a_near_miss_and_a_missing_file(check, command):
    status, out, err = check({**GOOD, "zero-ext": {}})
    assert status == 0 and "runs untouched" in out and 'Did you mean "zero_ext"' in err
    assert "absent.json is neither a file" in command("check", "absent.json")[2]


def test_schedule_compares_and_draws(command):
    status, out, _ = command("schedule", "--ranks", 2, "--micro-batches", 3)
    assert status == 0 and re.search(r"1f1b +1\.333 +25\.0% +2 +2\n", out)
    assert "1f1b\n  rank 0 FF..BBFBB.BB\n  rank 1 .FBBFBBFBB..\n" in out
    assert "dualpipev needs at least 4 micro-batches" in out


def test_the_ring_is_checked_and_drawn(check, command):
    status, out, _ = check({**GOOD, "zero_ext": {"pipeline": {"schedule": "ring", "stages": 4}}}, "--replicas", 4)
    assert (status, json.loads(out)["zero_ext"]["pipeline"]["schedule"]) == (0, "ring")
    status, out, _ = command("schedule", "ring", "--ranks", 2, "--stages-per-rank", 3)
    assert status == 0 and re.search(r"ring +1\.167 +14\.3% +2 +12\n", out)
    assert "ring\n  rank 0 ababab.\n  rank 1 .ababab\n" in out
    assert "1f1b\n  rank 0" in command("schedule", "ring", "1f1b")[1]
    assert "one micro-batch for each rank" in command("schedule", "ring", "--micro-batches", 3)[2]


def test_schedule_shortens_a_long_timeline_and_refuses_bad_input(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    rows = [line for line in command("schedule", "ZBV", "--micro-batches", 99)[1].splitlines() if "  rank" in line]
    assert len(rows) == 4 and all(" ~ " in row and len(row) <= 60 for row in rows)
    assert "allowed values are 1f1b" in command("schedule", "gpipe")[2]
    assert command("schedule", "dualpipev", "--micro-batches", 1)[0] == 1
    assert "at most 256 ranks" in command("schedule", "--ranks", 100_000)[2]
    with pytest.raises(SystemExit):
        command("schedule", "--ranks", 0)


@pytest.mark.slow
def test_the_demo_trains_the_same_in_less_memory(command, tmp_path):
    require_exact_stock()
    (text := tmp_path / "my; text.txt").write_text("Frühe Vögel fangen den Wurm.\r\n" * 20, encoding="utf-8-sig")
    status, out, err = command("demo", "--text", text, "--steps", 4)
    assert status == 0 and "100%" in err, err
    rows = {tuple(row[:2]): row[2:] for row in map(str.split, out.splitlines()) if row and row[-1] == "ms"}
    for job in ("pipeline", "ZeRO-3"):
        (first, last, *_), ours = rows[job, "stock"], rows[job, "zero_ext"]
        assert [float(loss) for loss in ours[:2]] == pytest.approx([float(first), float(last)], abs=2e-4)
        assert float(last) < float(first)
    stock, ours = rows["pipeline", "stock"], rows["pipeline", "zero_ext"]
    assert float(ours[2]) < 0.8 * float(stock[2]) and (stock[5], ours[5]) == ("MiB", "B")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"hi", "at least"),
        (b"ab\1\2\0" * 99, "not a text"),
        (("ab" * 200).encode("utf-16"), "UTF-8"),
    ],
)
def test_the_demo_refuses_bad_text(command, tmp_path, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    status, _, err = command("demo", "--text", tmp_path / "text")
    assert status == 1 and message in err
