"""The ``"zero_ext"`` section of a DeepSpeed config: finding it, reading it and checking it."""
