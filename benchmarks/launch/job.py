"""What the command asks of the ranks."""

import json
from typing import Any, NamedTuple


class Job(NamedTuple):
    suite: str
    quick: bool
    options: dict[str, Any]
    one_machine: bool = True
    emulated: bool = False
    visible_gpus: str | None = None  # the user's CUDA_VISIBLE_DEVICES, which the launcher overwrites

    def encode(self) -> str:
        """In hex, since pdsh hands its arguments to a shell."""
        return json.dumps(self).encode().hex()

    @classmethod
    def decode(cls, text: str) -> "Job":
        return cls(*json.loads(bytes.fromhex(text)))
