"""Every causal architecture in Transformers trains under the ring as it does unsplit."""

import warnings
from functools import partial

import pytest
import transformers

from tests.harness import run_ranks
from tests.hf.ring.support import assert_trains_alike, own_batches
from tests.hf.split.support import everyones
from tests.hf.split.tiny_models import ARCHITECTURES, tiny
from zero_ext import ZeroExtWarning

EXACT, UNTRIED = "exact", "does not train unsplit"
FEWEST_TRIED = 170


def trains_unsplit(architecture):
    try:
        loss = tiny(architecture)(**own_batches()[0]).loss
        loss.backward()
    except Exception:
        return False
    return bool(loss.isfinite())


def failure_of(architecture):
    try:
        assert_trains_alike(partial(tiny, architecture), tolerance=2e-3, steps=1).destroy()
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:400]
    return None


def verdict(architecture):
    """Of the step's two calls, the first is the layers' trial, and the second runs as later ones would."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", ZeroExtWarning)
        failure = failure_of(architecture)
    if any(everyones(failure)) and not all(everyones(trains_unsplit(architecture))):
        return UNTRIED
    return failure or (f"warns: {caught[0].message}" if caught else EXACT)


def verdicts(architectures):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    results = {}
    for architecture in architectures:
        results[architecture] = verdict(architecture)
        print(architecture, results[architecture], flush=True)  # shown if the ranks hang
    return results


@pytest.mark.slow
def test_every_architecture():
    by_rank = run_ranks(2, verdicts, sorted(ARCHITECTURES), timeout=900)
    unusual = {name: text for results in by_rank for name, text in results.items() if text not in (EXACT, UNTRIED)}
    assert not unusual
    assert list(by_rank[0].values()).count(EXACT) >= FEWEST_TRIED
