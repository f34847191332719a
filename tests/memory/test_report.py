import argparse
import json
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zero_ext.cli import report
from zero_ext.errors import ZeroExtError
from zero_ext.memory.records import RecordFile
from zero_ext.memory.report.page import render_page
from zero_ext.memory.report.reader import read_runs
from zero_ext.memory.report.summary import render_summary

MIB = 2**20
FINDING = "rank 1 grows 1.0 MiB a step: train.history (list) holds 35 tensors."


def write_run(folder, ranks=2, steps=40, run="2030-01-01T00:00:00", finding=FINDING, host="node"):
    for rank in range(ranks):
        file = RecordFile(folder, rank, run=run, world_size=ranks, host=host)
        for step in range(1, steps + 1):
            if step % 10 == 0:
                file.write("clear", step=step, reason="interval", released_bytes=step * MIB)
            live = (100 + step * (rank == 1)) * MIB
            file.write("sample", step=step, heap_live_bytes=live, heap_cached_bytes=0, process_bytes=live + 50 * MIB)
            if (rank, step) == (1, 35):
                file.write("finding", step=step, message=finding)
        file.close()


def command(*arguments):
    parser = argparse.ArgumentParser()
    report.configure(parser)
    return report.run(parser.parse_args(list(map(str, arguments))))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, tag, style):
        return sum(name == tag and attributes.get("class") == style for name, attributes in self.elements)


def test_the_command_prints_a_summary_and_writes_one_self_contained_page(tmp_path, capsys):
    write_run(tmp_path)
    assert command(tmp_path) == 0
    printed = capsys.readouterr().out
    assert "2 ranks, up to step 40" in printed and f"Step 35: {FINDING}" in printed
    assert "4 clears: 4 for interval. The largest gave back 40.0 MiB." in printed
    assert re.search(r"Live on the host heap +1 +node +101\.0 MiB +140\.0 MiB +140\.0 MiB", printed)
    source = (tmp_path / "report.html").read_text()
    page = Page(source)
    charts, legend = 2, 1
    assert FINDING in page.text and page.count("polyline", "rank0") == page.count("polyline", "rank1") == charts
    assert (page.count("path", "clear"), page.count("path", "finding")) == (4 * charts + legend, charts + legend)
    assert not re.search(r"src=|href=|url\(|@import|<script", source)


def test_the_report_needs_no_torch(tmp_path):
    write_run(tmp_path)
    code = "import sys, zero_ext.cli; assert zero_ext.cli.main(['report', '.']) == 0"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True, cwd=tmp_path)


def test_a_file_cut_anywhere_gives_every_whole_record(tmp_path):
    write_run(tmp_path, ranks=1, steps=11)
    path = tmp_path / "rank0.jsonl"
    whole = path.read_bytes()
    for size in range(whole.index(b"\n"), len(whole), 7):
        path.write_bytes(whole[:size])
        (run,) = read_runs(tmp_path)
        assert run.ranks[0].steps == len(re.findall(rb'"sample"[^\n]*}', whole[:size]))
        assert bool(run.notes) != whole[:size].endswith((b"}", b"\n"))
        assert render_summary(run) and render_page(run)


def test_a_restart_after_a_crash_keeps_both_runs(tmp_path, capsys):
    write_run(tmp_path, ranks=3)
    with (tmp_path / "rank0.jsonl").open("ab") as file:
        file.write(b'{"type":"sam\0\0\0')
    write_run(tmp_path, steps=5, run="2030-01-02T00:00:00")
    command(tmp_path)
    latest = capsys.readouterr().out
    assert "2 ranks, up to step 5" in latest and "run 2 of 2" in latest and "damaged" not in latest
    command(tmp_path, "--run", 1)
    first = capsys.readouterr().out
    assert "3 ranks, up to step 40" in first and "rank0.jsonl: skipped line 46, cut short or damaged" in first


def test_missing_ranks_and_foreign_files_are_named(tmp_path):
    write_run(tmp_path, ranks=3)
    (tmp_path / "rank2.jsonl").write_text("")
    (tmp_path / "metrics.jsonl").write_text('{"loss": 1}\n[1]\n')
    notes = " ".join(read_runs(tmp_path)[0].notes)
    assert all(words in notes for words in ("Only 2 of 3 ranks", "metrics.jsonl has no start", "rank2.jsonl has no"))


def test_files_that_an_editor_saved_and_copies_read_the_same(tmp_path):
    write_run(tmp_path)
    expected = read_runs(tmp_path)
    path = tmp_path / "rank1.jsonl"
    text = path.read_text()
    (tmp_path / "rank1 copy.jsonl").write_text(text)
    path.write_bytes(text.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert read_runs(tmp_path) == expected
    path.write_text(text, encoding="utf-16")
    assert "rank1.jsonl has no start record of zero_ext.memory in UTF-8" in read_runs(tmp_path)[0].notes[0]


def test_bad_input_is_refused_by_name(tmp_path):
    def refused(pattern, *arguments):
        with pytest.raises(ZeroExtError, match=pattern):
            command(*arguments)

    refused("nowhere does not exist", tmp_path / "nowhere")
    refused('holds no memory report.*"watch": true', tmp_path)
    write_run(tmp_path)
    path = tmp_path / "rank1.jsonl"
    refused("there is no run 2", tmp_path, "--run", 2)
    refused("would overwrite", tmp_path, "-o", path)
    refused("cannot write .*--output", tmp_path, "-o", tmp_path / "nowhere" / "page.html")
    path.write_text(path.read_text().replace('"version":1', '"version":2'))
    refused(r"rank1\.jsonl is in version 2 of the report format", tmp_path)


def test_users_text_stays_text(tmp_path):
    text = "cache['</title></p><script>alert(1)</script>\x1b[2J\udc80'] & \"more\""
    write_run(tmp_path, finding=text, host="<b>\x07", run="<i>")
    (run,) = read_runs(tmp_path)
    page = Page(render_page(run).encode().decode())
    assert not {tag for tag, _ in page.elements} & {"script", "b", "i"}
    assert '<script>alert(1)</script>\\x1b[2J\\udc80\'] & "more"' in page.text
    assert render_summary(run).replace("\n", "").isprintable()


def test_a_long_run_on_many_ranks_makes_a_small_page_that_keeps_a_spike(tmp_path):
    write_run(tmp_path, ranks=10, steps=3000)
    (run,) = read_runs(tmp_path)
    run.ranks[7].series["process_bytes"][1234] = (1235, 2**34)
    source = render_page(run)
    assert len(source) < 300_000 and "4 other ranks" in source and "16.0 GiB" in source
    assert re.search(r'points="[^"]*,16\.0[^"]*"><title>rank 7', source)  # at the top of the scale


VALUES = st.one_of(st.integers(), st.floats(), st.text(max_size=3), st.none(), st.lists(st.booleans(), max_size=1))
RECORDS = st.fixed_dictionaries(
    {
        "type": st.sampled_from(["sample", "sample", "clear", "finding", "new kind"]),
        "step": st.integers(-2, 50) | VALUES,
    },
    optional=dict.fromkeys(["process_bytes", "tensors_added", "reason", "released_bytes", "message"], VALUES),
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(records=st.lists(RECORDS, max_size=8))
def test_any_records_give_a_page_with_finite_coordinates(tmp_path_factory, records):
    folder = tmp_path_factory.mktemp("report")
    start = {"type": "start", "format": "zero_ext.memory", "version": 1, "rank": 0, "run": "r", "world_size": 1}
    (folder / "rank0.jsonl").write_text("\n".join(map(json.dumps, [{**start, "host": "h"}, *records])))
    (run,) = read_runs(folder)
    assert render_summary(run).startswith("Run of r")
    for tag, attributes in Page(render_page(run)).elements:
        if tag == "polyline":
            assert all(0 <= float(number) <= 560 for number in re.split("[ ,]", attributes["points"]))
