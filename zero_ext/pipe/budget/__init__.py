"""``pipeline.memory_budget``: measures the stages, and keeps each step within the budget."""
