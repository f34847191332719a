"""The step hook: clears caches when that helps, gives memory back, and names leaks."""
