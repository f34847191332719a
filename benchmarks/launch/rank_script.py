"""The script that the launcher starts for each rank."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])  # the project need not be installed
    from benchmarks.launch.job import Job

    job = Job.decode(sys.argv[-1])
    if job.one_machine:  # before torch is imported
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        if job.visible_gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = job.visible_gpus
    from benchmarks.launch import rank

    rank.serve(job)
