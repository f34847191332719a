"""Where to cut a Transformers model, decided before any of it is placed or read."""

from zero_ext.hf.budget.layout import Layout, choose_layout, expect_batch

__all__ = ["Layout", "choose_layout", "expect_batch"]
