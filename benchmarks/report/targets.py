"""Judges a suite's rows. A target applies only in the setting for which it was set."""

from collections.abc import Iterator
from typing import Any

from benchmarks.launch.network import bits_per_second
from benchmarks.suites import Row

Target = dict[str, Any]


def judge(suite: str, result: dict[str, Any]) -> list[Target]:
    rule = _RULES.get(suite)
    return list(rule(result["rows"], result)) if rule and result["status"] == "done" else []


def _at_most(what: str, figure: float, bound: float) -> Target:
    return {"what": what, "figure": figure, "at_most": bound, "met": figure <= bound}


def _where(rows: list[Row], **fields: Any) -> list[Row]:
    return [row for row in rows if fields.items() <= row.items()]


def _speed(rows: list[Row], result: dict[str, Any]) -> Iterator[Target]:
    if result["quick"]:  # its layers are smaller and its rounds few
        return
    for row in _where(rows, contender="zero_ext 1f1b"):
        yield _at_most(f"1f1b over stock's, {row['workload']}", row["time_ratio"], 1)
    ours, torch = (_where(rows, workload="large layers", engine=engine) for engine in ("zero_ext", "torch"))
    if not ours:
        return
    best, setting = min(ours, key=lambda row: row["over_limit"]), result["setting"]
    link = setting["link"] and bits_per_second(setting["link"])
    bounds = {(2, 1, None, 4): 1.08, (2, 2, 10**8, 8): 1.18}
    if bound := bounds.get((setting["ranks"], setting["nodes"], link, best["micro_batches"])):
        yield _at_most(f"the best schedule ({best['schedule']}) over the ideal", best["over_limit"], bound)
    if torch:
        rival = min(torch, key=lambda row: row["over_limit"])
        what = f"the best schedule ({best['schedule']}) over torch's best ({rival['schedule']})"
        yield _at_most(what, best["over_limit"] / rival["over_limit"], 1)


def _memory(rows: list[Row], result: dict[str, Any]) -> Iterator[Target]:
    if repeated := [row for row in rows if "tenfold_ratio" in row]:
        row = max(repeated, key=lambda row: row["tenfold_ratio"])
        yield _at_most(f"peak with ten times the micro-batches, worst ({row['contender']})", row["tenfold_ratio"], 1.05)


def _depth(rows: list[Row], result: dict[str, Any]) -> Iterator[Target]:
    if result["setting"]["ranks"] >= 8:
        for row in _where(rows, schedule="v_half"):
            yield _at_most("v_half's peak over 1f1b's", row["peak_ratio"], 0.7)


def _zero(rows: list[Row], result: dict[str, Any]) -> Iterator[Target]:
    for row in _where(rows, contender="zero_ext ZeRO-3"):
        yield _at_most(f"ZeRO-3's state over ZeRO-0's, {row['workload']}", row["state_ratio"], 0.55)
    for row in _where(rows, engine="zero_ext", reduce="step"):
        which = f"{row['contender']}, {row['workload']}"
        if "traffic_ratio" in row:
            yield _at_most(f"bytes sent with four times the micro-batches, {which}", row["traffic_ratio"], 1.25)
        if row["zero_stage"] == 3 and not result["quick"]:
            yield _at_most(f"step time over ZeRO-0's, {which}", row["time_ratio"], 1.6)


def _fine_tuning(rows: list[Row], result: dict[str, Any]) -> Iterator[Target]:
    setting, budgeted = result["setting"], [row for row in rows if row["budget"]]
    for row in budgeted:
        yield _at_most(f"peak over the budget, {row['contender']}", row["peak_bytes"] / row["budget"], 1)
    if result["quick"] or (setting["ranks"], setting["device"]) != (2, "cpu"):
        return
    for row in _where(rows, engine="ring"):
        yield from _against_zero_3("the ring's", row, 1, setting)
    for row in _where(rows, engine="zero_ext", budget=None):
        yield from _against_zero_3("the pipeline's", row, 0.75, setting)
    for row in budgeted[-1:]:
        yield _at_most(f"step time over ZeRO-1's with checkpointing, {row['contender']}", row["over_checkpointing"], 1)


def _against_zero_3(whose: str, row: Row, peak: float, setting: dict[str, Any]) -> Iterator[Target]:
    yield _at_most(f"{whose} peak over ZeRO-3's", row["peak_ratio"], peak)
    link = setting["link"] and bits_per_second(setting["link"])
    if speedup := {(1, None): 1.4, (2, 10**9): 2.3}.get((setting["nodes"], link)):
        yield _at_most(f"{whose} step time over ZeRO-3's", row["time_ratio"], round(1 / speedup, 3))


def _post_training(rows: list[Row], result: dict[str, Any]) -> Iterator[Target]:
    if result["quick"] or (result["setting"]["ranks"], result["setting"]["device"]) != (2, "cpu"):
        return
    (dpo, grpo), scaled = _where(rows, engine="ring"), _where(rows, scaled=True)[-1]
    yield _at_most("DPO: the ring's bytes over ZeRO-3's", dpo["sent_ratio"], 0.2)
    yield from _against_zero_3("DPO: the ring's", dpo, 1, result["setting"])
    yield _at_most("GRPO: the ring's peak over ZeRO-3's", grpo["peak_ratio"], 1)
    yield _at_most("GRPO: the ring's step time over ZeRO-3's", grpo["time_ratio"], 1)
    yield _at_most("GRPO: the ring's bytes over the scaled ZeRO-3's", grpo["sent_bytes"] / scaled["sent_bytes"], 0.05)
    yield _at_most("GRPO: the ring's step time over the scaled ZeRO-3's", grpo["ms"] / scaled["ms"], 0.2)


def _long_rows(rows: list[Row], result: dict[str, Any]) -> Iterator[Target]:
    for row in [] if result["quick"] else _where(rows, contender="zero_ext pipeline, recomputing in tiles"):
        yield _at_most(
            f"step time with tiles over that of recomputing alone, {row['workload']}", row["time_ratio"], 1.1
        )


def _chunked_loss(rows: list[Row], result: dict[str, Any]) -> Iterator[Target]:
    for row in [] if result["quick"] else _where(rows, contender="zero_ext chunked"):
        yield _at_most(f"time over the plain loss's, {row['workload']}", row["time_ratio"], 1.1)


def _weights(rows: list[Row], result: dict[str, Any]) -> Iterator[Target]:
    for row in _where(rows, contender="zero_ext"):
        unit = "the rank's share" if row["workload"].startswith("load") else "one file"
        yield _at_most(f"host memory over {unit}, {row['workload']}", row["units"], 1.25)


def _resume(rows: list[Row], result: dict[str, Any]) -> Iterator[Target]:
    row = max((row for row in rows if row["contender"] != "exported"), key=lambda row: row["state_ratio"])
    yield _at_most(f"host memory over the rank's own state, worst ({row['contender']})", row["state_ratio"], 2)


def _soak(rows: list[Row], result: dict[str, Any]) -> Iterator[Target]:
    for row in rows:
        yield _at_most(f"growth of live tensor bytes, {row['workload']}", row["live_growth_bytes"], 0)
        yield _at_most(f"growth of RSS in percent, {row['workload']}", 100 * row["resident_growth"], 1)


_RULES = {
    "fine_tuning": _fine_tuning,
    "post_training": _post_training,
    "long_rows": _long_rows,
    "chunked_loss": _chunked_loss,
    "speed": _speed,
    "memory": _memory,
    "depth": _depth,
    "zero": _zero,
    "weights": _weights,
    "resume": _resume,
    "soak": _soak,
}
