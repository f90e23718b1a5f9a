"""What every training command does first: start its processes, and settle its settings in the one right order."""

import functools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from tencentpretrain.config import ModelConfig, OptimConfig, RunConfig
from tencentpretrain.config.chat import TeacherConfig
from tencentpretrain.config.deepspeed import DeepSpeedFile
from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.config.run import ProcessConfig
from tencentpretrain.config.settings import Settings, Source
from tencentpretrain.config.tasks import AdversaryConfig
from tencentpretrain.engines import choose_engine
from tencentpretrain.engines.base import Engine
from tencentpretrain.engines.prepare import EnginePlan, choose_tuning
from tencentpretrain.errors import InputError
from tencentpretrain.files import ledger
from tencentpretrain.files.atomic import check_output
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.optim import str2optimizer, str2scheduler
from tencentpretrain.runtime import distributed
from tencentpretrain.runtime.hardware import Hardware, default_device, requested_device
from tencentpretrain.runtime.launch import run_rank, spawn_ranks
from tencentpretrain.runtime.mesh import arranged
from tencentpretrain.runtime.place import launcher_place
from tencentpretrain.training.run_files import RunFiles, summary_writer
from tencentpretrain.workflows.resume import ResumeCheck

logger = logging.getLogger(__name__)

Work = Callable[[torch.device, Settings], object]


class Run(NamedTuple):
    """One process's view of a run, before any data is read."""

    files: RunFiles
    source: ModelSource
    resume_check: ResumeCheck
    engine_class: type[Engine]
    engine_plan: EnginePlan

    def check_model(self, config: ModelConfig) -> None:
        """Refuse a model that the engine cannot train."""
        if reason := self.engine_class.model_refusal(self.engine_plan, config):
            raise InputError(reason)


def launch(work: Work, settings: Settings, prefers_gpu: bool = False, only_checks: bool = False) -> None:
    """Run `work` on every rank of this machine. With `only_checks`, no process is spawned."""
    config, on_rank = settings.build(ParallelConfig), functools.partial(_on_rank, work, settings, ledger.current())
    if place := launcher_place():
        if settings.is_given("world_size") and config.world_size != place.size:
            raise InputError(f"the launcher started {place.size} processes, not {settings.describe('world_size')}")
        settings.mark_needless(["gpu_ranks", "master_ip"], "the launcher decides that")
        run_rank(on_rank, place, config.backend)
        return
    config.local_ranks()  # Wrong ranks fail now, even in a dry run.
    config.mesh_shape(config.world_size)
    if config.world_size == 1:
        settings.mark_needless(["master_ip", "backend"], "there is one process")
    needs_group = config.world_size > 1 or choose_engine(config).needs_group
    if needs_group and not only_checks:
        spawn_ranks(on_rank, config, settings.build(ProcessConfig), settings.is_given("master_ip"))
    elif config.gpu_ranks and config.world_size == 1:
        work(requested_device(config.gpu_ranks[0]), settings)
    else:
        work(default_device() if prefers_gpu or needs_group else requested_device(None), settings)


def open_run(
    settings: Settings,
    device: torch.device,
    trains_adapters: bool = False,
    choose_config: Callable[[Settings], None] | None = None,
) -> Run:
    """Add to the settings what the run's files say. Each step depends on those before it."""
    # These four are read by name, because a resumed run's required flags are not known yet.
    output, resume_from = settings["output_model_path"], settings["resume_from_checkpoint"]
    files = RunFiles(output, settings["resume"], resume_from, settings["overwrite"])
    if files.continues_itself and settings["resume"]:
        settings.mark_needless(["resume_from_checkpoint"], "this output path has its own state")
    if files.continues_itself:  # The start is not read again, and may be one of the run's own files.
        files.may_replace(settings["pretrained_model_path"], settings["lora_pretrained_model_path"])
    start = _starting_path(settings)
    finds_base = start != settings["pretrained_model_path"]  # A teacher may be an adapter.
    source = ModelSource(settings, start, files.state, trains_adapters and not finds_base, finds_base, choose_config)
    parallel = settings.build(ParallelConfig)
    deepspeed_file = _read_deepspeed_file(settings, parallel) if parallel.uses_deepspeed else None
    resume_check = ResumeCheck(settings, files.state)  # It rescales step counts by the accumulation, now settled.

    run, optim, adversary = settings.build(RunConfig), settings.build(OptimConfig), settings.build(AdversaryConfig)
    _ = str2optimizer[optim.optimizer], str2scheduler[optim.scheduler]  # A wrong name fails before the long work.
    if run.tensorboard_dir:
        check_output(Path(run.tensorboard_dir, "events"), create=False)
        summary_writer()  # So does a missing extra.
    hardware = Hardware(device, run.precision)
    plan = EnginePlan(hardware, choose_tuning(run, parallel, hardware), run, optim, parallel, adversary, deepspeed_file)
    engine_class = choose_engine(parallel)
    if reason := engine_class.refusal(plan):
        raise InputError(reason)
    _mark_idle_settings(settings, plan)
    return Run(files, source, resume_check, engine_class, plan)


def _starting_path(settings: Settings) -> str | None:
    teacher = settings.build(TeacherConfig)
    if not teacher.teacher_layers:
        return settings["pretrained_model_path"]
    if settings["pretrained_model_path"] or not teacher.teacher_model_path:
        raise InputError(
            "--teacher_layers takes the student from --teacher_model_path, with no --pretrained_model_path"
        )
    return teacher.teacher_model_path


def _on_rank(work: Work, settings: Settings, files: ledger.Ledger, device: torch.device) -> None:
    config = settings.build(ParallelConfig)
    if device.type == "cpu" and config.backend != "gloo":
        settings.mark_needless(["backend"], "torch sees no GPU, and CPUs use gloo")
    shapes = distributed.collect(config.mesh_shape(distributed.size()))
    for rank, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise InputError(f"ranks 0 and {rank} differ in their layout: {shapes[0]} against {shape}")
    with ledger.keeping(files), arranged(shapes[0], device):
        work(device, settings)


def _read_deepspeed_file(settings: Settings, parallel: ParallelConfig) -> DeepSpeedFile:
    file = DeepSpeedFile(parallel.deepspeed_config, parallel.enable_zero3)
    for key, name, value, beats_default in file.claims:
        if beats_default and settings.source_of(name) <= Source.DEEPSPEED_FILE:
            settings.add(Source.DEEPSPEED_FILE, {name: value}, file.name)
            logger.info("%s: %s sets %s", file.name, key, settings.describe(name))
        elif value != settings[name]:
            logger.info("%s wins over %s %s in %s", settings.describe(name), key, json.dumps(value), file.name)
    return file


def _mark_idle_settings(settings: Settings, plan: EnginePlan) -> None:
    if plan.optim.scheduler == "constant":
        settings.mark_needless(["warmup"], "the constant schedule has none")
    if plan.hardware.device.type == "cpu":
        settings.mark_needless(["deterministic"], "a CPU's kernels always repeat")
    if plan.shape.data == 1:
        settings.mark_needless(["fsdp", "fsdp_shard_size"], "no other process is left to shard over")
    if plan.adversary.use_adv:
        others = ["pgd_k", "pgd_epsilon", "pgd_alpha"] if plan.adversary.adv_type == "fgm" else ["fgm_epsilon"]
        settings.mark_needless(others, f"adv_type is {plan.adversary.adv_type}")
