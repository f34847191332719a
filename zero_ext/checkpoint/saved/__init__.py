"""Reads a checkpoint by parameter name, whichever layout wrote it. It needs no engine and no ranks.

Terms:

- A *stage* is what one model-parallel rank saved: one rank of a pipeline, one tensor-parallel slice, or a whole model.
- A stage's *header* is its ``model_states`` file, and its *shards* are its replicas' ``optim_states`` files.
- A *master* is a tensor that the optimizer updates: a parameter, its fp32 copy, or a flat partition of several.
"""
