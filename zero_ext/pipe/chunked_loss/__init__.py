"""Cross-entropy after a linear head, without ever holding the whole logits."""
