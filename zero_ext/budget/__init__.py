"""The memory budget of every engine: the meter, what spares memory, and the planner."""
