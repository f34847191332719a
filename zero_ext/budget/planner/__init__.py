"""The cost model, and the search for a layout, a schedule and the layers to recompute. Nothing here needs torch."""
