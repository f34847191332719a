"""What happens to gradients between the backward passes and the optimizer step."""
