"""A stand-in accelerator, for machines that have none. Importing ``device`` switches it on for the process.

Tensors on "fake:N" lie in host memory and run the CPU's kernels, but to torch they are on an accelerator: mixing
devices raises, ``.numpy()`` raises, backward runs on autograd's device thread, the device has its own generator and its
own byte counts, and the current device is 0 until somebody sets it. Collectives go over gloo and, as NCCL does, refuse
host tensors and another rank's device. Nothing is asynchronous, so it cannot show stream races or NCCL's deadlocks.
"""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")


def library():
    """The path of the compiled device. It is built with g++, once for each release of torch."""
    name = hashlib.sha256(SOURCE.read_bytes() + importlib.metadata.version("torch").encode()).hexdigest()[:16]
    folder = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "zero_ext-tests"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"stand_in_{name}.so"
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            torch, draft = Path(importlib.util.find_spec("torch").origin).parent, path.with_suffix(".draft")
            command = ["g++", "-std=c++20", "-O0", "-shared", "-fPIC", f"-I{torch}/include", SOURCE, "-o", draft]
            subprocess.run([*command, f"-L{torch}/lib", "-lc10", "-ltorch_cpu"], check=True)
            draft.replace(path)
    return path


if __name__ == "__main__":
    library()
