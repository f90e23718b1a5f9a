"""From the settings to an engine."""

import contextlib
import functools
from collections.abc import Callable

import torch

from tencentpretrain.config import OptimConfig
from tencentpretrain.config.deepspeed import DeepSpeedFile
from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tasks import AdversaryConfig
from tencentpretrain.engines.adversary import Adversary
from tencentpretrain.engines.base import Engine
from tencentpretrain.engines.deepspeed import DeepSpeedEngine, DeepSpeedSetup
from tencentpretrain.engines.native import NativeEngine
from tencentpretrain.engines.prepare import choose_tuning, tune
from tencentpretrain.errors import InputError
from tencentpretrain.model import Model
from tencentpretrain.optim import str2optimizer, str2scheduler
from tencentpretrain.optim.muon import Muon
from tencentpretrain.runtime.hardware import Hardware


class EngineChoice:
    """Make it before the run's configs, since a DeepSpeed file may decide some of their settings."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._settings = settings
        self._file = DeepSpeedFile(settings) if settings.build(ParallelConfig).uses_deepspeed else None
        self.zero_stage = self._file.stage if self._file else None
        self.hardware = Hardware(device, settings["precision"])
        _ = str2optimizer[settings["optimizer"]], str2scheduler[settings["scheduler"]]  # A wrong name fails now.
        settings.mark_needless(["warmup"] * (settings["scheduler"] == "constant"), "the constant schedule has none")
        settings.mark_needless(["deterministic"] * (device.type == "cpu"), "a CPU's kernels always repeat")
        if self.zero_stage and settings["optimizer"] != "adamw":
            raise InputError(
                f"ZeRO stage {self.zero_stage} flattens the weights, which only adamw is known to bear; "
                f"with {settings.describe('optimizer')} use stage 0, or leave out --deepspeed"
            )
        self._adversary = settings.build(AdversaryConfig) if settings.build(AdversaryConfig).use_adv else None
        if self._adversary:
            others = ["pgd_k", "pgd_epsilon", "pgd_alpha"] if settings["adv_type"] == "fgm" else ["fgm_epsilon"]
            settings.mark_needless(others, f"adv_type is {settings['adv_type']}")
        if self._adversary and self._file:
            raise InputError("--use_adv moves weights within an update, which DeepSpeed does not allow; DDP does")
        if self.zero_stage == 3 and settings["compile"]:
            raise InputError("--compile does not work with ZeRO stage 3, which gathers weights between layers")
        if self.zero_stage == 3 and settings["contrastive_chunk_size"]:
            raise InputError(
                "--contrastive_chunk_size does not work with ZeRO stage 3: ranks may differ in their chunks"
            )
        self.tuning = choose_tuning(settings, self.hardware)

    def start(self, build_model: Callable[[], Model], config: OptimConfig, pretraining: bool) -> Engine:
        setup = DeepSpeedSetup(self._file, self.hardware) if self._file else None
        # Whoever asks for ZeRO is short of memory.
        self.hardware.set_up_for_training(self._settings["deterministic"], keep_freed=setup is None)
        with setup.sharding() if setup else contextlib.nullcontext():
            model = build_model()
        model.chunk_size = self._settings["contrastive_chunk_size"]
        tune(model, self.tuning)
        kind = functools.partial(DeepSpeedEngine, setup=setup) if setup else NativeEngine
        engine = kind(model, self.hardware, config, pretraining)
        engine.tuning = self.tuning
        if isinstance(engine.optimizer, Muon):
            engine.optimizer.compiles = self.tuning.compiles
            engine.optimizer.trains_in_bf16 = self.hardware.precision_name == "bf16"
        engine.adversary = Adversary(self._adversary, model) if self._adversary else None
        return engine
