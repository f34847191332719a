"""Cross-entropy after a linear head, without ever holding the whole logits."""

from zero_ext.pipe.chunked_loss.head import ChunkedHead
from zero_ext.pipe.chunked_loss.loss_fn import CrossEntropyLoss

__all__ = ["ChunkedHead", "CrossEntropyLoss"]
