"""DeepSpeed's pipeline module, with interleaved placement."""

from zero_ext.pipe.interleaving import InterleavedModule


class PipelineModule(InterleavedModule):
    """``num_stages`` counts a pipeline's ranks, as in DeepSpeed. Each of them holds ``stages_per_rank`` stages."""
