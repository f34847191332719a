"""An ordinary DeepSpeed script, which knows nothing of the plugin."""

import argparse
import os
import sys

import deepspeed
import torch
from deepspeed.runtime.zero import GatheredParameters

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--local_rank", type=int, required=True)
args = parser.parse_args()

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed()
torch.manual_seed(0)
module = deepspeed.PipelineModule([torch.nn.Linear(4, 4) for _ in range(4)], 2, loss_fn=torch.nn.MSELoss())
engine = deepspeed.initialize(args=args, model=module, model_parameters=module.parameters())[0]
data = iter([(torch.ones(1, 4), torch.zeros(1, 4))] * 4)
losses = [round(engine.train_batch(data).item(), 5) for _ in range(2)]
if engine.global_rank == 0:
    homes = [kind.__module__.partition(".")[0] for kind in (type(engine), GatheredParameters)]
    beside_script = sys.path[0] == os.path.dirname(os.path.realpath(__file__))
    # In one piece, as the ranks and the launcher share a pipe.
    os.write(1, f"RESULT {' '.join(homes)} {beside_script} {losses}\n".encode())
