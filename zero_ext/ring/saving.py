"""The engine's methods that save and load."""

import functools
import os
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine

from zero_ext.checkpoint import load, save
from zero_ext.checkpoint.saved.files import header_name, optimizer_suffix
from zero_ext.checkpoint.saved.ring import INNER
from zero_ext.errors import ZeroExtError
from zero_ext.ring.checkpoints import RingView
from zero_ext.ring.gathering import Gathers
from zero_ext.ring.ring import Ring


class SavingEngine(DeepSpeedEngine):
    ring: Ring
    gathers: Gathers
    is_destroyed: bool

    def view(self) -> RingView:
        return RingView(self, self.ring)

    @functools.wraps(DeepSpeedEngine.save_checkpoint)
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> object:
        self._check_alive()
        self.gathers.check_none_open("save a checkpoint", allows_reading=True)
        return save.save_checkpoint(self.view(), super().save_checkpoint, *args, **kwargs)

    @functools.wraps(DeepSpeedEngine.load_checkpoint)
    def load_checkpoint(self, *args: object, **kwargs: object) -> object:
        self._check_alive()
        self.gathers.check_none_open("load a checkpoint")
        self.gathers.before_update()
        self.ring.release_memory()
        self.ring.store.adopt()
        result = load.load_checkpoint(self.view(), super().load_checkpoint, *args, **kwargs)
        self.ring.store.after_roll_call()
        return result

    @functools.wraps(DeepSpeedEngine.save_16bit_model)
    def save_16bit_model(self, *args: object, **kwargs: object) -> bool:
        if not self.zero_optimization_partition_weights() and not self.checkpoint_engine.is_decoupled():
            return super().save_16bit_model(*args, **kwargs)  # scripts call it on rank 0 alone
        return save.save_16bit_model(self.view(), super().save_16bit_model, *args, **kwargs)

    def state_on_rank_0(self, wanted: Callable[[str, torch.Tensor], bool]) -> dict[str, object] | None:
        """Collective. The model's state in host memory, with the ``wanted`` weights. The other ranks get None."""
        if self.ring.is_dissolved:
            return self.module.state_dict() if self.global_rank == 0 else None
        with self.ring.conductor.between_calls("the gathering of all weights on rank 0"):
            return self.view().on_rank_0(wanted)

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, object] | None:
        return self.state_on_rank_0(lambda _, weight: weight.requires_grad or not exclude_frozen_parameters)

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def _save_checkpoint(
        self, save_dir: str, tag: str, client_state: object = None, exclude_frozen_parameters: bool = False
    ) -> None:
        save.holding_errors(self._write_files, save_dir, tag, client_state or {}, exclude_frozen_parameters)

    def _write_files(self, save_dir: str, tag: str, client_state: dict[str, object], exclude_frozen: bool) -> None:
        model, own = self.view().contents(exclude_frozen)
        folder = os.path.join(save_dir, tag)
        versions = {"ds_config": self.config, "ds_version": deepspeed.__version__}
        name = f"{'bf16_' * self.bfloat16_enabled()}zero_pp_rank_{self.global_rank}_{optimizer_suffix(0)}"
        self.checkpoint_engine.save({INNER: own, **versions}, os.path.join(folder, name))
        if (self.local_rank if self.use_node_local_storage() else self.global_rank) == 0:
            header = {**model, **self._progress(), **versions, **client_state}
            self.checkpoint_engine.save(header, os.path.join(folder, header_name(0)))
            self._copy_recovery_script(save_dir)

    def _progress(self) -> dict[str, object]:
        has_sampler = self.training_dataloader is not None and self.curriculum_learning_enabled()
        return {
            "optimizer": None,
            "lr_scheduler": None if self.lr_scheduler is None else self.lr_scheduler.state_dict(),
            "data_sampler": self.training_dataloader.data_sampler.state_dict() if has_sampler else None,
            "skipped_steps": self.skipped_steps,
            "global_steps": self.global_steps,
            "global_samples": self.global_samples,
            "dp_world_size": dist.get_world_size(),
            "mp_world_size": 1,
        }

    def _get_ckpt_name(self, checkpoints_path: str, tag: str, *args: object, **kwargs: object) -> str:
        return os.path.join(checkpoints_path, str(tag), header_name(0))

    def _check_alive(self) -> None:
        if self.is_destroyed:
            raise ZeroExtError("This engine has been destroyed, or its model has been given to a newer engine.")
