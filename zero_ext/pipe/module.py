"""DeepSpeed's pipeline module, with interleaved placement."""

from typing import Any

from zero_ext.pipe.interleaving import InterleavedModule, is_v_shaped, stages_per_rank
from zero_ext.pipe.plan.schedules import Placement


class PipelineModule(InterleavedModule):
    """``num_stages`` counts a pipeline's ranks, as in DeepSpeed. Each of them holds ``stages_per_rank`` stages."""


def placement_of(module: Any) -> Placement:
    return Placement(module.num_pipeline_stages(), stages_per_rank(module), is_v_shaped(module))
