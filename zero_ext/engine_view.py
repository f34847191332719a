"""The parts of DeepSpeed's engine that zero_ext uses, as a type. DeepSpeed itself has no annotations.

The optimizer and the module are of a dozen classes with little in common, so they stay untyped.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch

Switch = Callable[[], bool]


class Engine(Protocol):
    module: Any
    optimizer: Any  # DeepSpeed's wrapper, if the config asks for one
    basic_optimizer: Any
    lr_scheduler: Any
    device: torch.device
    config: dict[str, Any]
    _config: Any  # DeepSpeed's reading of it
    monitor: Any
    timers: Any
    mpu: Any
    training_dataloader: Any
    param_names: dict[torch.nn.Parameter, str]

    global_rank: int
    local_rank: int
    dp_world_size: int
    mp_world_size: int
    has_moe_layers: bool
    expert_parallel_group: dict[str, Any]

    global_steps: int
    global_samples: int
    skipped_steps: int
    torch_autocast_z0_gradscaler: Any
    _global_grad_norm: Any
    _running_engine_backward: bool

    zero_optimization: Switch
    zero_optimization_stage: Callable[[], int]
    zero_optimization_partition_gradients: Switch
    zero_optimization_partition_weights: Switch
    zero_cpu_offload: Switch
    fp16_enabled: Switch
    fp16_auto_cast: Switch
    torch_autocast_enabled: Switch
    torch_autocast_dtype: Callable[[], torch.dtype]
    get_data_types: Callable[[], tuple[torch.dtype, torch.dtype]]
    gradient_clipping: Callable[[], float]
    train_batch_size: Callable[[], int]
    steps_per_print: Callable[[], int | None]
    wall_clock_breakdown: Switch
    memory_breakdown: Switch
    flops_profiler_enabled: Switch
    random_ltd_enabled: Switch

    empty_partition_cache: Callable[[], None]
    held_tensors: Callable[[], dict[str, Any]]  # only the ring has it

    checkpoint_engine: Any
    seq_data_parallel_group: Any
    seq_dp_world_size: int
    loaded_checkpoint_dp_world_size: int | None
    loaded_checkpoint_mp_world_size: int | None
    load_universal_checkpoint: Switch
    use_node_local_storage: Switch
    curriculum_learning_enabled: Switch
    zero_nvme_offload_optimizer: Switch
    zero_gather_16bit_weights_on_model_save: Switch
    _get_buffer_names: Callable[[], list[str]]

    get_global_grad_norm: Callable[[], Any]
    zero_grad: Callable[[], None]
    allreduce_gradients: Callable[[], None]
    destroy: Callable[[], None]
    _backward_prologue: Callable[[], None]
    _backward_epilogue: Callable[[], None]


class StockPipelineEngine(Engine, Protocol):
    """What DeepSpeed's ``PipelineEngine`` adds."""

    grid: Any
    stage_id: int
    num_stages: int
    micro_batches: int
    is_data_parallel: bool
    is_model_parallel: bool
    is_pipe_partitioned: bool
    is_grad_partitioned: bool
    using_bf16_optimizer: bool

    data_iterator: Any
    batch_fn: Any
    loss: Any
    agg_train_loss: torch.Tensor
    agg_additional_losses: dict[str, torch.Tensor] | None
    summary_events: list[tuple[str, float, int]]

    _curr_ckpt_path: Any
    _force_grad_boundary: bool
    _INSTRUCTION_MAP: dict[type, Callable[..., None]]
    _exec_optimizer_step: Callable[[], None]
    _exec_reduce_grads: Callable[[], None]


class OwnPipelineEngine(StockPipelineEngine, Protocol):
    """What zero_ext's ``PipelineEngine`` adds, for the parts that it is made of."""

    stages: list[Any]
    measures_gradient_norm: bool
    _sharded: Any
