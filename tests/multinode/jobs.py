"""The script that the launcher runs on each node: ``jobs.py FOLDER SECTION JOB:FAULT ...``.

Starting a launcher costs many seconds, so each rank forks once for each case, and the cases run side
by side as separate jobs. A case ends as any script does, through the interpreter's own exit.
"""

import gc
import json
import os
import sys
import time
from unittest import mock

import deepspeed
import torch
import torch._dynamo  # which each case would otherwise import for itself
import torch.nn.functional as F
from torch import nn

import tests.harness.cpu_ranks  # noqa: F401
import zero_ext.activation
import zero_ext.activation.parts

WIDTH = 16
ODD_RANK = 1
RANK = int(os.environ["RANK"])


class Slow(nn.Linear):
    """Nearly all of a step is spent here, so that is where a fault strikes."""

    def forward(self, x):
        time.sleep(0.05)
        return super().forward(x)


def layers():
    return [Slow(WIDTH, WIDTH) for _ in range(4)]


def batch():
    return torch.randn(2, WIDTH), torch.randn(2, WIDTH)


def pipeline(config, stages=None):
    deepspeed.init_distributed()
    module = deepspeed.PipelineModule(layers(), stages or int(os.environ["WORLD_SIZE"]), loss_fn=F.mse_loss)
    engine = deepspeed.initialize(model=module, config={**config, "gradient_accumulation_steps": 4})[0]
    return lambda: engine.train_batch(iter(batch, None))


def overlap(config):
    section = {**config["zero_ext"], "pipeline": {"schedule": "zb1p", "overlap": True}}
    return pipeline({**config, "zero_ext": section})


def replicas(config):
    """With one stage on each rank, a pipeline's peers are all in its data-parallel group."""
    return pipeline(config, stages=1)


def zero3(config, model=None):
    config = {**config, "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000}}
    engine = deepspeed.initialize(model=model or nn.Sequential(*layers()), config=config)[0]

    def step():
        inputs, labels = batch()
        engine.backward(F.mse_loss(engine(inputs), labels))
        engine.step()

    return step


def early_gather(config):
    """As ``from_pretrained`` does it."""
    with deepspeed.zero.Init(config_dict_or_path={**config, "zero_optimization": {"stage": 3}}, dtype=torch.float32):
        model = nn.Sequential(*layers())

    def gather():
        with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
            nn.init.zeros_(model[0].bias)
            time.sleep(0.5)

    gather()
    train = zero3(config, model)
    return lambda: (train(), gather())


def forget_interface():
    """Stands for an NCCL job with no GLOO_SOCKET_IFNAME. Here gloo is the job's own backend, so it keeps its own."""
    from zero_ext.comm import tcp

    listen = tcp._bound_listener

    def without_variable():
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=""):
            return listen()

    tcp._bound_listener = without_variable


def run_case(job, fault, section):
    started = time.monotonic()
    if fault == "loopback":
        forget_interface()
    if RANK == ODD_RANK and fault != "no_plugin":
        zero_ext.activation.arm()  # the node may have ZERO_EXT_DISABLE set for the sake of other cases
        if fault == "version":
            zero_ext._version.VERSION = "0.0.1"
        elif fault == "section":
            section["gather"] = {"bucket_size": 4096}
    optimizer = {"type": "Adam", "params": {"torch_adam": True}}
    step = globals()[job]({"train_micro_batch_size_per_gpu": 2, "optimizer": optimizer, "zero_ext": section})
    for _ in range(2):
        step()
    if fault == "loopback":
        print(f"trained after {time.monotonic() - started:.1f} s", flush=True)
        sys.exit()
    return step


def report(descriptor, **fields):
    os.write(descriptor, f"\ncase {json.dumps({'rank': RANK, **fields})}\n".encode())


def main(folder, section, *cases):
    children, output = {}, os.dup(1)
    gc.freeze()  # DeepSpeed collects garbage many times while it builds an engine
    for number, case in enumerate(cases):
        if child := os.fork():
            children[child] = case
            continue
        log = os.open(os.path.join(folder, f"{case}.{RANK}"), os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ["MASTER_PORT"] = str(29900 + number)
        step = run_case(*case.split(":"), json.loads(section))
        report(output, case=case, training=True)
        while True:
            step()
    statuses = []
    while children:
        child, status = os.wait()
        statuses.append(os.waitstatus_to_exitcode(status))
        report(output, case=children.pop(child), status=statuses[-1])
    sys.exit(int(all(statuses)))


if __name__ == "__main__":
    main(*(word for word in sys.argv[1:] if not word.startswith("--local_rank=")))
