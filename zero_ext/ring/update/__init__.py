"""From the gradients to the new weights."""
