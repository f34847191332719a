"""Messages from the ranks to the command.

They travel as lines of output, which every launcher forwards, so the nodes need no shared disk.
"""

import json
import os
import sys
from typing import Any

_MARK = "@benchmark-event "
_listening = False


def start() -> None:
    """Call on rank 0 of a job that the command started."""
    global _listening
    _listening = True


def emit(kind: str, value: Any) -> None:
    # One write, so that another rank's output cannot land inside the line.
    os.write(sys.stdout.fileno(), f"\n{_MARK}{json.dumps([kind, value])}\n".encode())


def tell(kind: str, value: Any) -> None:
    """Every rank may call this. Only rank 0 is heard."""
    if _listening:
        emit(kind, value)


def parse(line: str) -> tuple[str, Any] | None:
    """A launcher may put the host's name before the line."""
    _, found, rest = line.partition(_MARK)
    try:
        kind, value = json.loads(rest) if found else (None, None)
    except ValueError:  # a traceback may quote the mark
        return None
    return (kind, value) if found else None
