"""Importing this prepares DeepSpeed for ranks on a CPU."""

import logging
from unittest import mock

import deepspeed


def waiting_for_each_gather(gather_all):
    """Of the gathers that end a ZeRO-3 step, 0.18 waits only for the last. Gloo may finish them in any order."""
    post = deepspeed.comm.all_gather_into_tensor

    def post_and_wait(*args, **kwargs):
        (work := post(*args, **kwargs)).wait()
        return work

    return mock.patch.object(deepspeed.comm, "all_gather_into_tensor", post_and_wait)(gather_all)


deepspeed.utils.logger.setLevel(logging.ERROR)
if deepspeed.get_accelerator().device_name() == "cpu":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # spares a long compile
    # A mock: torch computes in fp16 on any CPU, but DeepSpeed's probe asks for hardware support.
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
    if deepspeed.__version__.startswith("0.18."):
        # A mock: its activation checkpoints make a device stream that they never use, which fails on CPU.
        type(deepspeed.get_accelerator()).Stream = staticmethod(lambda **_: None)
        Init = deepspeed.zero.Init
        Init._allgather_params_coalesced = waiting_for_each_gather(Init._allgather_params_coalesced)
