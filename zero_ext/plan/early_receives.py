"""Moves receives ahead of the tick at which they are due.

No byte moves until the receiver has posted its end, and real passes never keep to the planner's clock.
A receive moves past actions alone, so each rank's transfers keep their order, and with it their proof.
"""

from zero_ext.plan.lowering import Exchange, Expect, Lowered, Message, Program, Transfer, needed_by
from zero_ext.plan.schedules import Action


def with_early_receives(plan: Lowered, stages: int) -> list[Program]:
    leading = _leading_in_swaps(plan, stages)
    return [_moved(program, leading, stages) for program in plan.programs]


def _leading_in_swaps(plan: Lowered, stages: int) -> set[Transfer]:
    """Where two ranks swap a message each, one may go ahead of the batch: the one that is needed first.

    Larger batches stay whole. NCCL would run their parts one after another, all along the pipeline.
    """
    wanted = plan.ticks_of_use(stages)
    pairs = {
        (*step.receives, *step.sends)
        for program in plan.programs
        for step in program
        if isinstance(step, Exchange) and len(step.sends) == len(step.receives) == 1
    }

    def turn(transfer: Transfer) -> tuple[int, bool]:
        return wanted[transfer.message], not transfer.message.is_gradient

    return {one for one, other in pairs if (other, one) in pairs and turn(one) < turn(other)}


def _moved(program: Program, leading: set[Transfer], stages: int) -> Program:
    moved: Program = []
    after_exchange = 0
    used_at: dict[Message | None, int] = {None: 0}
    last_from: dict[int, Message] = {}
    for step in program:
        if isinstance(step, Action):
            if message := needed_by(step, stages):
                used_at[message] = len(moved)
        elif isinstance(step, Exchange):
            early = tuple(transfer for transfer in step.receives if not step.sends or transfer in leading)
            # Posting a receive waits for the last one from its sender, so not before that one is needed.
            places = [used_at.get(last_from.get(transfer.sender), len(moved)) for transfer in early]
            if early and (place := max(after_exchange, *places)) < len(moved):
                moved.insert(place, Expect(early, step))
            last_from.update((transfer.sender, transfer.message) for transfer in step.receives)
            after_exchange = len(moved) + 1
        moved.append(step)
    return moved
