"""Prints the comparison of the ways, and then one config or else the remedies."""

from collections.abc import Iterator

from zero_ext.budget.planner.report import size_text
from zero_ext.cli.plan import advice
from zero_ext.cli.plan.remedies import remedies
from zero_ext.cli.plan.ways import RING, STOCK, Answer, Planner
from zero_ext.wording import table


def show(planner: Planner) -> int:
    tokens = planner.args.tokens
    answers = [planner.at(way, tokens) if tokens else planner.longest(way) for way in planner.ways()]
    print("\n".join(_assumptions(planner)), end="\n\n")
    print(_comparison(_better_zero_stages(answers, by_time=bool(tokens)), by_time=bool(tokens)), end="\n\n")
    fitting = [answer for answer in answers if answer.fits]
    if not fitting:
        working = [f"- {remedy}" for remedy in remedies(planner, answers)]
        ending = "Each of these changes would make it fit:" if working else "No single change would make it fit."
        print(f"It does not fit. {ending}", *working, sep="\n")
        return 1
    if not tokens:
        longest = max(answer.tokens for answer in fitting)
        limit = planner.shapes.architecture.longest_row
        beyond = f" The model has only {limit:,} positions, and what follows is for those." * (0 < limit < longest)
        print(f"Rows of {longest:,} tokens fit.{beyond}\n")
        tokens = min(longest, limit or longest)
        again = [planner.at(answer.way, tokens) for answer in fitting if answer.tokens >= tokens]
        fitting = [answer for answer in again if answer.fits] or fitting
    print("\n\n".join(advice.recommendation(planner, advice.best_of(planner, fitting))))
    return 0


def _assumptions(planner: Planner) -> Iterator[str]:
    args, shapes, device = planner.args, planner.shapes, planner.device
    weights = f"{shapes.weights / 1e9:.2f} billion weights"
    if shapes.active < shapes.weights:
        weights += f", of which a token uses {shapes.active / 1e9:.2f} billion"
    yield f"{args.model}: {weights}."
    if args.bits:
        yield f"The linear layers{' and the experts' * shapes.has_expert_stacks} are in {args.bits} bits."
    trained = f"LoRA of rank {args.lora} trains {shapes.trained / 1e6:.1f} million" if args.lora else "All are trained"
    yield f"{trained} in {args.dtype} with a fused Adam."
    to_host = f", {size_text(device.host_bytes_per_second)}/s from host memory (--host-link)" * device.has_host
    yield (
        f"Assumed: {size_text(device.link.bytes_per_second)}/s between ranks (--link){to_host}, "
        f"and {device.flops / 1e12:g} TFLOP/s (--tflops)."
    )
    yield "These are estimates. Under a memory budget, training measures the layers and plans again."


def _better_zero_stages(answers: list[Answer], by_time: bool) -> list[Answer]:
    """One row for each ring and move."""

    def badness(answer: Answer) -> tuple[bool, float]:
        if not answer.fits:
            return True, answer.peak
        return False, answer.seconds if by_time else -answer.tokens

    rows: dict[object, list[Answer]] = {}
    for answer in answers:
        way = answer.way
        rows.setdefault((way.stages, way.move) if way.kind == RING else way, []).append(answer)
    return [min(alike, key=badness) for alike in rows.values()]


def _comparison(answers: list[Answer], by_time: bool) -> str:
    fastest = min((answer.seconds for answer in answers if answer.fits), default=0)
    last = "step time" if by_time else "longest row"
    rows = [("way", "saves memory by", "stages", "ZeRO", "peak", "on host", "fits", "sent in a step", last)]
    for answer in answers:
        figure = f"{answer.seconds / (fastest or 1):.2f}" if by_time else f"{answer.tokens:,}"
        row = (
            _name(answer),
            _savings(answer),
            "-" if answer.way.kind == STOCK else str(answer.way.stages),
            str(answer.way.zero_stage),
            size_text(answer.peak),
            size_text(answer.on_host.size) if answer.on_host.size else "-",
            "yes" if answer.fits else "no",
            size_text(answer.sent) if answer.sent else "-",
            figure if answer.fits else "-",
        )
        rows.append(row)
    return table(rows, text_columns=2)


def _name(answer: Answer) -> str:
    way = answer.way
    if answer.layout is not None:
        return f"{way.kind}, {answer.layout.plan.mode.schedule}"
    if way.kind == STOCK:
        return f"stock ZeRO-{way.zero_stage}"
    return f"{way.kind}, {way.move}" if way.stages > 1 else way.kind


def _savings(answer: Answer) -> str:
    used = {
        "recomputing": any(choice.recomputed for choice in answer.choices),
        "tiles": any(choice.is_tiled for choice in answer.choices),
        "offload": any(choice.is_offloaded for choice in answer.choices) or answer.on_host.has_optimizer,
        "streaming": answer.on_host.streamed > 0,
    }
    return ", ".join(word for word, is_used in used.items() if is_used) or "-"
