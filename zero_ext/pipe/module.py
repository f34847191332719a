"""DeepSpeed's pipeline module, with interleaved placement."""

from typing import Any

from zero_ext.errors import ConfigError, ZeroExtError
from zero_ext.pipe.interleaving import InterleavedModule, is_v_shaped, stages_per_rank
from zero_ext.pipe.plan.schedules import Placement


class PipelineModule(InterleavedModule):
    """``num_stages`` counts a pipeline's ranks, as in DeepSpeed. Each of them holds ``stages_per_rank`` stages."""

    # Set by an engine that shows the stages in turn. Stock's would train the first of them alone.
    is_driven = False

    def __init__(self, *args: Any, stages_per_rank: int = 1, **kwargs: Any) -> None:
        if type(stages_per_rank) is not int or stages_per_rank < 1:
            raise ConfigError(f"stages_per_rank must be a whole number, 1 or more, and is {stages_per_rank!r}.")
        self.stages_per_rank = stages_per_rank
        super().__init__(*args, **kwargs)

    def forward(self, forward_input: Any) -> Any:
        if self.stages_per_rank > 1 and not self.is_driven:
            raise ZeroExtError(
                "A module with several stages per rank runs only on zero_ext's pipeline engine. "
                'Add a "zero_ext" section to the config, or call zero_ext.initialize.'
            )
        return super().forward(forward_input)


def placement_of(module: Any) -> Placement:
    return Placement(module.num_pipeline_stages(), stages_per_rank(module), is_v_shaped(module))
