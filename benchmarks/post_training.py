"""DPO and GRPO as one data-parallel script, under ZeRO, FSDP2 and the ring."""

import functools
import importlib.util
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F

from benchmarks import Skipped, events
from benchmarks.fine_tuning import ACROSS_NODES, ON_GPU, QUICK, contenders
from benchmarks.fine_tuning.contenders import Contender, Step
from benchmarks.fine_tuning.workload import Batch, Workload
from benchmarks.measure import bytes_sent, check_losses, on_gpu, ratio, take_turns, worst
from benchmarks.meters import Footprint
from benchmarks.pipeline import compare
from benchmarks.suites import Row
from zero_ext.comm import accelerator_device

COMPLETIONS, PROMPT, NEW_TOKENS = 4, 8, 32
ZERO_3 = Contender("stock", 3)
SCALED = ZERO_3._replace(scaled=True)
RING = SCALED._replace(engine="ring")
FOR_DPO = [ZERO_3, SCALED, Contender("stock", 1), Contender("fsdp"), RING, RING._replace(move="activations")]


def run(quick: bool, rounds: int | None = None) -> Iterator[Row]:
    if importlib.util.find_spec("trl") is None:
        raise Skipped("It needs TRL. Install the extra: pip install -e '.[bench]'")
    if dist.get_world_size() < 2:
        raise Skipped("A pipeline needs 2 ranks or more.")
    workload = Workload(QUICK if quick else ON_GPU if on_gpu() else ACROSS_NODES)
    rounds = rounds or (2 if quick else 3)
    yield from _compare("DPO", _dpo, FOR_DPO, workload, rounds)
    for row in _compare("GRPO", _grpo, [ZERO_3, SCALED, RING], workload, rounds):
        tokens = COMPLETIONS * NEW_TOKENS * dist.get_world_size()
        yield {**row, "tokens_per_second": 1e3 * tokens / row["ms"]}


def _compare(
    task: str, build: Callable[[Contender, Workload], Step], field: list[Contender], workload: Workload, rounds: int
) -> Iterator[Row]:
    rows, steps = {}, {}
    for contender in field:
        events.tell("progress", f"bytes of {task} under {contender.name}")
        rows[contender.name], steps[contender.name] = _build_and_meter(build, contender, workload)
    check_losses({name: row["losses"] for name, row in rows.items()}, 10 * compare.TOLERANCE)
    seconds, first = take_turns(steps, rounds, task), rows[ZERO_3.name]
    for name, row in rows.items():
        ratios = {f"{kind}_ratio": row[f"{kind}_bytes"] / first[f"{kind}_bytes"] for kind in ("peak", "sent")}
        times = compare.timing(name, seconds) | ratio("over_scaled", seconds[name], seconds[SCALED.name])
        yield {"workload": f"{task}, {workload.name}", **row, **ratios, **times}


def _build_and_meter(build: Any, contender: Contender, workload: Workload) -> tuple[Row, Callable[[], float]]:
    footprint, peaks = Footprint(), []
    step = build(contender, workload)
    losses, whole = [step(workload.short_batches)], functools.partial(step, workload.batches)
    sent = bytes_sent(lambda: peaks.append(footprint.peak_of(lambda: losses.append(whole()))))
    return {**contender.fields(), "losses": worst(losses), "peak_bytes": worst(peaks)[0], "sent_bytes": sent}, whole


def _log_probabilities(model: Any, tokens: torch.Tensor, start: int) -> torch.Tensor:
    """Of each row's tokens from ``start`` on."""
    logits = model(input_ids=tokens, logits_to_keep=tokens.shape[1] - start + 1).logits[:, :-1]
    return -F.cross_entropy(logits.flatten(0, 1), tokens[:, start:].flatten(), reduction="none").view(len(tokens), -1)


def _own_tokens(batches: list[Batch]) -> list[torch.Tensor]:
    return [batch["input_ids"].to(accelerator_device()) for batch in batches[dist.get_rank() :: dist.get_world_size()]]


def _dpo(contender: Contender, workload: Workload) -> Step:
    """Each example's thirds are a prompt, a chosen and a rejected answer."""
    learner = contenders.learner(contender, workload, workload.model().train(), rate=1e-5)
    reference = contenders.frozen(contender, workload, workload.model().eval())

    def step(batches: list[Batch]) -> float:
        losses, examples = [], _own_tokens(batches)
        for tokens in examples:
            third = tokens.shape[1] // 3
            prompt, chosen, rejected = tokens[:, : 3 * third].chunk(3, dim=1)
            pair = torch.cat([prompt.expand(2, -1), torch.cat([chosen, rejected])], dim=1)
            with torch.no_grad():
                before = _log_probabilities(reference, pair, third).sum(1)
            gain = _log_probabilities(learner.model, pair, third).sum(1) - before
            learner.backward((loss := -F.logsigmoid(0.1 * (gain[0] - gain[1]))) / len(examples))
            losses.append(loss.item())
        learner.update()
        return statistics.mean(losses)

    return step


def _grpo(contender: Contender, workload: Workload) -> Step:
    """Each rank samples completions of one prompt, and is rewarded for tokens of even number."""
    learner = contenders.learner(contender, workload, model := workload.model(), rate=1e-5)

    def step(batches: list[Batch]) -> float:
        prompts = _own_tokens(batches)[0][:, :PROMPT].expand(COMPLETIONS, -1)
        torch.manual_seed(dist.get_rank())
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        with _gathered(learner.model) if contender == ZERO_3 else nullcontext():
            tokens = model.eval().generate(prompts, do_sample=True, use_cache=True, pad_token_id=0, **lengths)
        rewards, likelihoods = (tokens[:, PROMPT:] % 2 == 0).float().mean(1), []
        model.train()
        for row, advantage in zip(tokens, rewards - rewards.mean(), strict=True):
            likelihood = _log_probabilities(learner.model, row[None], PROMPT).mean()
            learner.backward(-advantage * likelihood / COMPLETIONS)
            likelihoods.append(likelihood.item())
        learner.update()
        return -statistics.mean(likelihoods)  # GRPO's own loss is near zero, and so compares badly

    return step


@contextmanager
def _gathered(engine: Any) -> Iterator[None]:
    """What TRL does by default to generate under ZeRO-3."""
    from trl.models.utils import add_hooks, remove_hooks

    with deepspeed.zero.GatheredParameters(engine.parameters()):
        remove_hooks(engine)
        yield
        add_hooks(engine)
