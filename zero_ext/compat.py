"""The releases that are known to work, and the one list of private names of other libraries that we rely on.

Each part's names are checked when the part starts. tests/test_private_names.py fails if code uses one that is not here.
"""

import functools
import importlib
import inspect
import re
import sys
from typing import Any

import deepspeed
import torch
from packaging.version import Version

from zero_ext.errors import ZeroExtError, warn

OLDEST, NEWEST = Version("0.18.9"), Version("0.20.4")
OLDEST_TORCH = Version("2.11")

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_PIPELINE_ENGINE = "deepspeed.runtime.pipe.engine:PipelineEngine"
_PIPELINE_MODULE = "deepspeed.runtime.pipe.module:PipelineModule"
_ZERO_2 = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"
_ZERO_3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
_PARTITION = "deepspeed.runtime.zero.partition_parameters"
_OFFLOAD = "deepspeed.runtime.zero.parameter_offload"
_COORDINATOR = "deepspeed.runtime.zero.partitioned_param_coordinator:PartitionedParameterCoordinator"

OPTIONAL = "optional"

# For each part, the owners of its names: "module" or "module:Class". A name that several parts use stands once.
NAMES: dict[str, dict[str, str]] = {
    "core": {
        _ENGINE: "_config _take_model_step _zero3_consolidated_16bit_state_dict",
        "deepspeed.runtime.config:DeepSpeedConfig": "_param_dict",
        "deepspeed.runtime.bf16_optimizer:BF16_Optimizer": "_hp_mapping",
        "deepspeed.runtime.utils": "OutputBackwardHookManager",
        "deepspeed.utils.debug": "param_names",
        _OFFLOAD: "FWD_MODULE_STACK DeepSpeedZeRoOffload.partition_all_parameters "
        "DeepSpeedZeRoOffload._register_deepspeed_module",
        _PARTITION: "_external_params Init.param_id",
        "torch": "_foreach_copy_",
        "torch._C": "_current_graph_task_id",
        "torch:Tensor": "_post_accumulate_grad_hooks _values",
        "torch:UntypedStorage": "_cdata",
        "torch.autograd:Variable": "_execution_engine",
        "torch.distributed:ProcessGroup": "_device_types _get_sequence_number_for_group _get_backend",
        "torch.distributed.distributed_c10d": "_get_default_store _world",
        "torch.nn:Module": "_backward_pre_hooks _buffers _call_impl _forward_hooks _forward_hooks_with_kwargs "
        "_forward_pre_hooks _forward_pre_hooks_with_kwargs _modules _non_persistent_buffers_set _parameters",
        "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes _get_current_dispatch_mode_stack "
        "_pop_mode _push_mode",
        "torch.utils._pytree": "tree_map_only",
    },
    "gather": {
        _COORDINATOR: "_invalidate_trace",
        _PARTITION: "Init._partition",
        _ZERO_3: "_optimizer_states_and_gradient_swap_in _swappable_optimizer_subgroup _writeback_swap_state "
        "_z3_optimizer get_param_id grad_position",
    },
    "checkpointing": {
        _ENGINE: "_commit_decoupled_checkpoint _save_checkpoint _save_moe_checkpoint _save_zero_checkpoint",
        _ZERO_2: "_hp_optimizer_states_linked _lazy_init_hp_params_optimizer_state",
        "deepspeed.utils.groups": "_get_expert_data_parallel_rank _get_expert_parallel_rank",
        "torch.nn:Module": "_load_from_state_dict _load_state_dict_pre_hooks _metadata",
        "torch.optim.lr_scheduler:SequentialLR": "_last_lr _schedulers",
    },
    "pipeline engine": {
        _ENGINE: "_backward_epilogue _backward_prologue _copy_recovery_script _curr_ckpt_path _get_buffer_names "
        "_forward_epilogue _forward_prologue _get_ckpt_name _global_grad_norm _running_engine_backward "
        "_configure_checkpointing clip_fp32_gradients",
        _PIPELINE_ENGINE: "_INSTRUCTION_MAP _aggregate_total_loss _exec_backward_pass _exec_forward_pass "
        "_exec_load_micro_batch _exec_optimizer_step _exec_recv_activations _exec_recv_grads _exec_reduce_grads "
        "_exec_reduce_tied_grads _exec_schedule _exec_send_activations _exec_send_grads _force_grad_boundary "
        "_next_batch _reduce_outputs",
        _PIPELINE_MODULE: "_build _count_layer_params _grid _index_tied_modules _is_checkpointable _layer_specs "
        "_local_start _local_stop _partition_layers _precompute_checkpointable_values _synchronize_tied_weights _topo",
        _ZERO_2: "_model_parallel_all_reduce",
        _ZERO_3: "_get_norm_groups _partition_all_parameters",
        "deepspeed.runtime.base_optimizer:ZeROOptimizer": "clear_backward_seen_flag",
        "deepspeed.runtime.bf16_optimizer:BF16_Optimizer": "_hp_grad",
        "deepspeed.utils.groups": "_create_expert_and_data_parallel",
        "torch": "_foreach_mul_ _foreach_norm",
        "torch._C": "_autograd._get_current_graph_task_keep_graph _autograd._top_saved_tensors_default_hooks _nn "
        "_will_engine_execute_node",
        "torch:Tensor": "_backward_hooks _indices _is_zerotensor",
        "torch.autograd": "_profiler_enabled",
        "torch._C:_FunctionBase": "_input_metadata",
    },
    # These mark the releases whose ZeRO copes with parameters that the step's last backward pass does not reach.
    "pipeline with ZeRO-2": {_ZERO_2: "_publish_unpublished_offload_grads _release_preflattened_grad_buffers"},
    "pipeline with ZeRO-3": {_ZERO_3: "_fill_missing_grad_partitions"},
    "splitting of models": {
        "torch._C": "_disabled_torch_function_impl _swap_tensor_impl",
        "torch:Tensor": "_base _make_subclass _make_wrapper_subclass _version",
        "torch.nn:Module": "_compiled_call_impl",
        "torch.nn.modules.module": "_global_forward_hooks _global_forward_pre_hooks",
        "torch.overrides": "_get_current_function_mode _pop_mode_temporarily",
    },
    "ring": {
        _ENGINE: "_broadcast_model _check_for_duplicates _configure_basic_optimizer _configure_bf16_optimizer "
        "_configure_distributed_model _configure_optimizer _configure_zero_optimizer _do_optimizer_sanity_check "
        "_set_client_model _start_timers _stop_timers",
        "torch:Tensor": "_is_view _typed_storage",
        "torch.optim.lr_scheduler": "_opt_called",
    },
    # zero_ext.hf checks these under the name of each package that a feature needs.
    "transformers": {
        "torch": "_has_compatible_shallow_copy_type _C._storage_Use_Count ops.aten._to_copy ops.aten._unsafe_view",
        "torch._ops:OpOverload": "_overloadname _schema",
        "torch.nn:Module": "_save_to_state_dict",
        "transformers:PreTrainedConfig": "_experts_implementation _name_or_path",
        "transformers.integrations.moe": "_apply_gate",
        "transformers:PreTrainedModel": "_gradient_checkpointing_func _keys_to_ignore_on_save _load_pretrained_model",
        "transformers.core_model_loading": "_weight_conversions",
        "transformers.integrations.deepspeed": "_hf_deepspeed_config_weak_ref",
        "transformers.utils.output_capturing": "_active_collector",
    },
    "accelerate": {
        "transformers:Trainer": "_load_optimizer_and_scheduler _prepare_inputs _run_epoch _save",
        "accelerate.state:AcceleratorState": "_shared_state",
    },
    "peft": {},
    "trl": {"trl:SFTTrainer": "_total_train_tokens"},
    # Only some releases or builds have these, and the code does without.
    OPTIONAL: {
        _ENGINE: "_has_autoep_layers _running_engine_step _unmanaged_backward_count",
        _PIPELINE_ENGINE: "_inference_schedule _train_schedule",
        _COORDINATOR: "_PartitionedParameterCoordinator__params_to_release",
        _PARTITION: "Init._zero_init_param _ds_z3_eager_fallback_owner _ds_z3_gathered_param_context_depth",
        _ZERO_2: "_grad_acc_hooks _release_ipg_buffers _wait_for_offload_copies",
        _ZERO_3: "_leaf_module_hooks",
        "deepspeed.module_inject.auto_ep_layer": "_deepep_exchange",
        "deepspeed.runtime.base_optimizer:ZeROOptimizer": "_backward_active_depth",
        "deepspeed.runtime.pipe.dualpipev:DualPipeVModule": "_active_phase",
        "deepspeed.runtime.reflow.reflow_stage3": "_wait_for_pending_state_updates",
        "torch._C": "_host_emptyCache",
        "trl.generation.vllm_generation:VLLMGeneration": "_dist _iter_model_params _iter_named_params",
        "trl.trainer.utils": "_CHUNKED_LOGPROB_CHUNK_SIZE",
        "trl.models.utils": "_unwrap_model_for_generation",
        "peft.tuners.lora.layer:ParamWrapper": "_did_swap_in_out_features",
        "transformers.integrations.moe": "_apply_post_expert_norm _is_expert_parallel",
        "torch._dynamo.eval_frame:OptimizedModule": "_orig_mod",
        "torch.distributed:ProcessGroupGloo": "_Options._timeout",
        "torch.nn:Parameter": "_is_param",
        "transformers:PreTrainedModel": "_hf_peft_config_loaded _is_hf_initialized _kernels_device",
        "transformers:PreTrainedConfig": "_attn_implementation",
        "transformers.utils.output_capturing": "_hidden_states_layers _output_capturing_hooks_installed",
    },
}


def installed() -> Version:
    return Version(Version(deepspeed.__version__).base_version)


@functools.cache
def check_release() -> None:
    release = installed()
    if release < OLDEST:
        raise ZeroExtError(f"zero_ext needs DeepSpeed {OLDEST} or later, and {release} is installed.")
    if Version(torch.__version__).release < OLDEST_TORCH.release:  # a vendor's 2.11.0a0 counts as 2.11
        raise ZeroExtError(f"zero_ext needs torch {OLDEST_TORCH} or later, and {torch.__version__} is installed.")
    if release > NEWEST:
        warn(f"DeepSpeed {release} is newer than {NEWEST}, the last release that zero_ext was tested with.")


def names_of(part: str) -> list[str]:
    return [
        f"{owner}{'.' if ':' in owner else ':'}{name}" for owner, names in NAMES[part].items() for name in names.split()
    ]


def lacking(part: str) -> str:
    return ", ".join(name for name in names_of(part) if not has(name))


def require(part: str, switch_off: str) -> None:
    """Refuse at start-up a part that would otherwise fail in mid-run."""
    if missing := lacking(part):
        raise ZeroExtError(
            f"zero_ext's {part} needs {missing}, which DeepSpeed {deepspeed.__version__} or torch "
            f"{torch.__version__} lacks. Install a DeepSpeed from {OLDEST} to {NEWEST} with a torch that zero_ext was "
            f"tested with, or set {switch_off} in the zero_ext section."
        )


def has(name: str) -> bool:
    """Whether ``name``, written as ``"package.module:Class.attribute"``, exists.

    An attribute of instances counts if the source of its owner assigns it.
    """
    module, _, attributes = name.partition(":")
    *path, last = attributes.split(".")
    try:
        owner: Any = functools.reduce(getattr, path, importlib.import_module(module))
    except (ImportError, AttributeError):
        return False
    if not last or hasattr(owner, last):
        return True
    modules = {base.__module__ for base in owner.__mro__[:-1]} if isinstance(owner, type) else {module}
    return any(_assigns(module, last) for module in modules)


def _assigns(module: str, attribute: str) -> bool:
    assigned = _attributes_assigned_in(module)
    return assigned is None or attribute in assigned


@functools.cache
def _attributes_assigned_in(module: str) -> frozenset[str] | None:
    """None if a Python module was installed without its source."""
    try:
        with open(inspect.getsourcefile(sys.modules[module]) or "", encoding="utf-8") as file:
            source = file.read()
    except (OSError, TypeError):
        return None if getattr(sys.modules[module], "__file__", "").endswith(".pyc") else frozenset()
    found = re.findall(r"\.(\w+)(?:: [^=\n]+)? = |__setattr__\(\s*\"(\w+)\"", source)
    return frozenset(plain or quoted for plain, quoted in found)
