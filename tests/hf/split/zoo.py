"""Trains a tiny model of every causal architecture in Transformers on two ranks, and prints the manual's list.

python -m tests.hf.split.zoo [PATTERN ...] [--schedule NAME]
"""

import argparse
import contextlib
import fnmatch
import os
import sys
import textwrap
import warnings
from functools import partial

import transformers

from tests.harness import run_ranks
from tests.hf.split.support import assert_trains_alike, whole_loss
from tests.hf.split.tiny_models import ARCHITECTURES, micro_batches, tiny

EXACT, REFUSED, WRONG, UNTRIED = "Exact", "Refused", "Wrong", "Not tried, as the tiny model does not train unsplit"
PER_START = 20


def verdict(architecture, schedule):
    from zero_ext.hf.replay.anatomy import SplitError

    try:
        loss = whole_loss(tiny(architecture), micro_batches(1))
        loss.backward()
        assert loss.isfinite()
    except Exception as error:
        return UNTRIED, repr(error)[:100]
    try:
        assert_trains_alike(partial(tiny, architecture), tolerance=2e-3, schedule=schedule).destroy()
    except SplitError as refusal:
        return REFUSED, str(refusal).partition("exactly. ")[2].partition("\n")[0]
    except Exception as error:
        return WRONG, f"{type(error).__name__}: {error}"[:300]
    return EXACT, ""


def verdicts(architectures, schedule=None):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    return {architecture: verdict(architecture, schedule) for architecture in architectures}


def as_text(results):
    paragraphs = []
    for outcome in (EXACT, REFUSED, WRONG, UNTRIED):
        found = {name: reason for name, (kind, reason) in sorted(results.items()) if kind == outcome}
        if found and outcome in (REFUSED, WRONG):
            lines = [f"- `{name}`: {reason}" for name, reason in found.items()]
            paragraphs.append("\n".join([f"**{outcome} ({len(found)}):**", "", *lines]))
        elif found:
            text = f"**{outcome} ({len(found)}):** {', '.join(found)}."
            paragraphs.append(textwrap.fill(text, 120, break_on_hyphens=False))
    return "\n\n".join(paragraphs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="model types, with wildcards")
    parser.add_argument("--schedule")
    options = parser.parse_args()
    chosen = sorted({name for pattern in options.patterns for name in fnmatch.filter(ARCHITECTURES, pattern)})
    if not chosen:
        parser.error(f"no architecture matches {' '.join(options.patterns)}")
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    results = {}
    for start in range(0, len(chosen), PER_START):
        with open(os.devnull, "w") as sink, contextlib.redirect_stdout(sink):
            by_rank = run_ranks(2, verdicts, chosen[start : start + PER_START], options.schedule, timeout=900)
        for name in by_rank[0]:
            results[name] = max(rank[name] for rank in by_rank)
            print(f"{len(results)} of {len(chosen)}", name, *results[name], sep=" | ", file=sys.stderr)
    print(as_text(results))
    return any(kind == WRONG for kind, _ in results.values())


if __name__ == "__main__":
    from tests.hf.split import zoo  # the ranks find a function by its module's name

    sys.exit(zoo.main())
