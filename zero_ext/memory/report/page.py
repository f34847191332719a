"""One HTML page that needs no other file, no network and no script."""

from html import escape
from importlib import resources

from zero_ext.memory.report import summary
from zero_ext.memory.report.chart import Chart, coloured_ranks
from zero_ext.memory.report.reader import FIGURES, Event, Run

_MEANINGS = {
    "device_live_bytes": "Tensors in use. No clear can lower this.",
    "device_cached_bytes": "Reserved by the allocator and not in use.",
    "heap_live_bytes": "CPU tensors and all else that malloc has handed out. No clear can lower this.",
    "heap_cached_bytes": "Freed, but not yet returned to the system. An estimate.",
    "pinned_live_bytes": "Page-locked host tensors in use.",
    "pinned_cached_bytes": "Page-locked and not in use.",
    "process_bytes": "The resident set size.",
    "tensors_added": "Live tensor objects, beyond those that existed when the watch began.",
}


def render_page(run: Run) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    notes = "".join(f'<p class="note">{_text(note)}</p>' for note in run.notes)
    events = "".join(map(_event, summary.events_of(run))) or "<p>No findings.</p>"
    charts = "".join(_figure(run, name) for name in summary.figures_of(run)) or "<p>No step was recorded.</p>"
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Memory report</title>
<style>{style}</style>
</head>
<body>
<h1>Memory report</h1>
<p class="quiet">{_text(summary.headline(run))}</p>
{notes}
<h2>Findings</h2>
{events}
<h2>Memory between steps</h2>
<p>{_text(summary.clears_line(run))}</p>
{_legend(run)}
<div class="charts">{charts}</div>
<h2>By rank</h2>
{_table(run)}
</body>
</html>
"""


def _text(text: str) -> str:
    return escape(summary.printable(text))


def _event(event: Event) -> str:
    label = "Out of memory after" if event.kind == "out_of_memory" else "Found at"
    message = "\n".join(map(_text, event.message.split("\n")))
    return f'<div class="event"><strong>{label} step {event.step:,}</strong><p>{message}</p></div>'


def _legend(run: Run) -> str:
    coloured = coloured_ranks(run)
    keys = [(f"rank{index}", "M0 7H24", f"rank {number}") for index, number in enumerate(coloured)]
    if len(run.ranks) > len(coloured):
        keys.append(("other", "M0 7H24", summary.counted(len(run.ranks) - len(coloured), "other rank")))
    keys += [("clear", "M12 3v8", "clear"), ("finding", "M12 0v14", "finding")]
    items = (f'<li><svg viewBox="0 0 24 14"><path class="{key}" d="{d}"/></svg>{label}</li>' for key, d, label in keys)
    return f'<ul class="legend">{"".join(items)}</ul>'


def _figure(run: Run, name: str) -> str:
    caption = f'<figcaption><h3>{FIGURES[name]}</h3><span class="quiet">{_MEANINGS[name]}</span></figcaption>'
    return f"<figure>{caption}{Chart(run, name).svg()}</figure>"


def _table(run: Run) -> str:
    header, *rows = summary.table(run)
    head = "".join(f'<th scope="col">{_text(cell)}</th>' for cell in header)
    body = "".join(f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="wide"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
