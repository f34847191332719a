"""Places each stage's one gather and one reduction of a step, where other stages have passes to run."""

from zero_ext.plan.lowering import Exchange, Expect, Gather, Program, Reduce, made_by, needed_by
from zero_ext.plan.schedules import Action


def with_gathers_and_reductions(program: Program, stages: int) -> Program:
    """A stage is gathered while its first input is on its way, and reduced once its last message has left."""
    first: dict[int, Action] = {}
    last: dict[int, Action] = {}
    where: dict[object, int] = {}
    for index, step in enumerate(program):
        if isinstance(step, Action):
            first.setdefault(step.stage, step)
            last[step.stage], where[step] = step, index
        elif isinstance(step, Exchange | Expect):
            for transfer in (*getattr(step, "sends", ()), *step.receives):
                where.setdefault(transfer.message, index)

    def place(action: Action, message: object) -> int:
        return where.get(message, where[action])

    inserts: list[tuple[int, Gather | Reduce]] = []
    for stage, opening in first.items():
        # A message between two stages of this rank has no transfer, so the pass itself marks the place.
        inserts.append((place(opening, needed_by(opening, stages)), Gather(stage)))
        inserts.append((place(last[stage], made_by(last[stage], stages)) + 1, Reduce(stage)))
    placed = list(program)
    for index, collective in sorted(inserts, key=lambda insert: insert[0], reverse=True):
        placed.insert(index, collective)
    return placed
