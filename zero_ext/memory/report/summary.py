"""A run in a few lines and one table, for the terminal and the page alike."""

from collections import Counter

from zero_ext import wording
from zero_ext.config.sizes import format_bytes
from zero_ext.memory.report.reader import FIGURES, Event, Rank, Run

_MOST_REASONS = 4


def figures_of(run: Run) -> list[str]:
    """The figures that any rank has, except those that were always zero."""
    series = [rank.series for rank in run.ranks.values()]
    return [name for name in FIGURES if any(value for one in series for _, value in one.get(name, ()))]


def format_figure(name: str, value: float) -> str:
    return format_bytes(value) if name.endswith("_bytes") else f"{value:,.0f}"


def headline(run: Run) -> str:
    steps = max(rank.steps for rank in run.ranks.values())
    return f"Run of {run.name}: {counted(run.world_size, 'rank')}, up to step {steps:,}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def events_of(run: Run) -> list[Event]:
    return sorted((event for rank in run.ranks.values() for event in rank.events), key=lambda event: event.step)


def clears_line(run: Run) -> str:
    """All ranks clear together, so the rank with the fullest file speaks for the rest."""
    clears = max((rank.clears for rank in run.ranks.values()), key=len)
    if not clears:
        return "No cache was cleared."
    reasons = Counter(clear.reason for clear in clears)
    parts = [f"{count:,} for {reason}" for reason, count in reasons.most_common(_MOST_REASONS)]
    parts += ["and others"] * (len(reasons) > _MOST_REASONS)
    most = max(clear.released_bytes for rank in run.ranks.values() for clear in rank.clears)
    return f"{counted(len(clears), 'clear')}: {', '.join(parts)}. The largest gave back {format_bytes(most)}."


def table(run: Run) -> list[list[str]]:
    """The header comes first."""

    def row(rank: Rank, name: str) -> list[str]:
        values = [value for _, value in rank.series[name]]
        amounts = (format_figure(name, value) for value in (values[0], values[-1], max(values)))
        return [FIGURES[name], str(rank.number), rank.host, *amounts]

    rows = [row(rank, name) for name in figures_of(run) for rank in run.ranks.values() if name in rank.series]
    return [["Between steps", "Rank", "Host", "First", "Last", "Highest"], *rows]


def render_summary(run: Run) -> str:
    rows = [[printable(cell) for cell in row] for row in table(run)]
    lines = [headline(run), *run.notes, "", *wording.table(rows).split("\n"), "", clears_line(run), ""]
    for event in events_of(run):
        first, *rest = event.message.split("\n")
        lines += [f"Step {event.step:,}: {first}", *(f"  {line}" for line in rest)]
    if not events_of(run):
        lines.append("No findings.")
    return "\n".join(map(printable, lines))


def printable(text: str) -> str:
    """Names from the user's program reach the files. They must not steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
