"""Resolve and check everything about a pre-training run, before any weight is allocated."""

import dataclasses
import logging
from pathlib import Path

import torch

from tencentpretrain.config import ModelConfig, OptimConfig
from tencentpretrain.config.data import FolderConfig
from tencentpretrain.config.options import options_of
from tencentpretrain.config.run import PretrainConfig
from tencentpretrain.config.settings import Settings, Source
from tencentpretrain.data.order import Order
from tencentpretrain.engines.choice import EngineChoice
from tencentpretrain.errors import InputError
from tencentpretrain.loading.model_config import check_inputs, settle_model_config
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.loading.towers import choose_towers
from tencentpretrain.loading.weights import starting_model
from tencentpretrain.model import Model
from tencentpretrain.objectives import str2objective
from tencentpretrain.runtime import distributed
from tencentpretrain.training import Job
from tencentpretrain.training.run_files import RunFiles
from tencentpretrain.workflows.preprocess import image_folder_dataset
from tencentpretrain.workflows.pretrain.datasets import (
    arranged,
    build_loaders,
    find_labels,
    open_dataset,
    settle_data_config,
)
from tencentpretrain.workflows.pretrain.fit import check_fit, choose_targets
from tencentpretrain.workflows.recipe import choose_recipe, describe_tokenizers, with_image_tokenizer
from tencentpretrain.workflows.resume import ResumeCheck, inheritable

logger = logging.getLogger(__name__)


class PretrainPlan:
    def __init__(self, settings: Settings, files: RunFiles, device: torch.device) -> None:
        self.settings, self.files = settings, files
        self.source = ModelSource(settings, settings["pretrained_model_path"], files.state, trains_adapters=True)
        self.engine = EngineChoice(settings, device)
        self._run = ResumeCheck(settings, files.state)
        self.config, self.optim = settings.build(PretrainConfig), settings.build(OptimConfig)
        self.ranks = max(distributed.size(), settings["world_size"])  # A dry run spawns none.

        paths = {"train": self.config.dataset_path, "valid": self.config.valid_dataset_path}
        titles = {"train": self.config.titles_data_path}
        if Path(self.config.dataset_path).is_dir():  # A folder does not say what it is for.
            settings.add(Source.DATASET, {"data_processor": self.source.about.get("data_processor", "vit")}, "")
        opened = {
            split: image_folder_dataset(settings, path)
            if Path(path).is_dir()
            else open_dataset(path, titles.get(split))
            for split, path in paths.items()
            if path
        }
        if not Path(self.config.dataset_path).is_dir():
            settings.mark_needless(options_of(FolderConfig), "the dataset is no folder of images")
        data = settle_data_config(settings, opened["train"])
        self.objective = str2objective[data.data_processor]
        stored_files = [*((dataset.path, dataset.about) for dataset in opened.values()), self.source.stored]
        self.recipe = choose_recipe(settings, data, self.objective.dataset, stored_files)
        self.datasets = {split: arranged(one, self.objective, self.recipe) for split, one in opened.items()}
        self.model_config = self._settle_model()
        self.loaders = build_loaders(self.datasets, self.config, self.objective, self.recipe)
        global_batch = self.config.batch_size * self.config.accumulation_steps * self.ranks
        self.order = Order(len(self.loaders["train"]), global_batch, self.config.seed)
        self._check_lengths()
        if self.config.batch_tokens and "valid" not in self.loaders:
            settings.mark_needless(["batch_size"], "--batch_tokens fills the batches")
        self._run.check(self.identity)
        if "valid" not in self.loaders:
            settings.mark_needless(["eval_steps", "patience"], "there is no validation split")

    @property
    def resolved(self) -> dict[str, object]:
        return inheritable(self.model_config, self.recipe.config, self.optim, self.config)

    @property
    def identity(self) -> dict[str, object]:
        data = {name: getattr(self.recipe.config, name) for name in self.objective.dataset.settings}
        return {
            "dataset": self.datasets["train"].fingerprint[:16],
            "validation dataset": self.datasets["valid"].fingerprint[:16] if "valid" in self.datasets else None,
            "split": [len(loader.documents) for loader in self.loaders.values()],
            "data_processor": self.recipe.config.data_processor,
            "seq_length": self.recipe.config.seq_length,
            **data,
            "batch_tokens and batches per update": self.config.batch_tokens
            and [self.config.batch_tokens, self.config.accumulation_steps * self.ranks],
            **self._run.of(self.order, self.optim, self.model_config),
        }

    def model(self) -> Model:
        """With its starting weights. Under torch.device("meta") this checks them and allocates nothing."""
        labels = self.recipe.labels
        relabelled = labels is not None and self.source.about.get("labels", labels.names) != labels.names
        model = starting_model(
            self.source, self.model_config, self.config.seed, self.config.deep_init, ["cls"] * relabelled
        )
        check_fit(model, self.objective.trainer, self.recipe.config.data_processor)
        if self.model_config.use_lora and self.source.checkpoint is None:
            logger.warning("LoRA without --pretrained_model_path adapts a random model, which is not saved")
        self.settings.log_needless()
        return model

    def job(self) -> Job:
        config, recipe = self.config, self.recipe
        engine = self.engine.start(self.model, self.optim, pretraining=True)
        about = describe_tokenizers(recipe) | {"data_processor": recipe.config.data_processor} | self.source.base
        if recipe.labels is not None:
            about["labels"] = recipe.labels.names
        # Such a model is used as it is, and its later positions are untrained.
        if self.objective.trainer.needs_dual or recipe.image_tokenizer:
            about["settings"] = {"seq_length": recipe.config.seq_length}
        return Job(
            config=config,
            optim=self.optim,
            engine=engine,
            files=self.files,
            order=self.order,
            total_steps=config.total_steps,
            loaders=self.loaders,
            about=about,
            settings=self.resolved,
            identity=self.identity,
            keep_checkpoints=config.keep_checkpoints,
            batch_tokens=config.batch_tokens,
        )

    def _settle_model(self) -> ModelConfig:
        """Also tells the recipe what the loaders need to know of the model."""
        settings, recipe, trainer = self.settings, self.recipe, self.objective.trainer
        dataset, processor = self.datasets["train"], recipe.config.data_processor
        targets = choose_targets(settings, trainer, f"{dataset.path}, made with data_processor {processor},")
        settings.mark_needless(["prefix_lm_loss"] * (not trainer.honours_prefix_lm_loss), "only llm_sft uses it")
        labels = None
        if "label" in self.objective.dataset.format.columns:
            is_stated = settings.is_given("labels_num") or self.files.state is not None
            if settings["classes_fraction"] < 1 and Path(self.config.dataset_path).is_dir():
                is_stated = False
                settings.mark_needless(["labels_num"], "the head has the classes that --classes_fraction keeps")
            labels = find_labels(dataset, settings["labels_num"] if is_stated else None)
        elif targets == trainer.targets:
            unused = ["labels_num", *["pooling"] * (not trainer.needs_dual)]
            settings.mark_needless(unused, f"data_processor {processor} has no class labels")
        recipe, decided = with_image_tokenizer(recipe, self.objective.dataset, self.source)
        tgt_tokenizer = recipe.tgt_tokenizer if self.objective.dataset.has_target_tokenizer else None
        decided |= ({"labels_num": len(labels)} if labels else {}) | (
            choose_towers(self.source) if trainer.needs_dual and len(trainer.reads) == 1 else {}
        )
        config = settle_model_config(self.source, recipe.tokenizer, tgt_tokenizer, target=targets, **decided)
        check_inputs(config, trainer.reads, f"data_processor {processor}")
        self.recipe = dataclasses.replace(
            recipe, prefix_lm_loss=settings["prefix_lm_loss"], labels=labels, model=config
        )
        return config

    def _check_lengths(self) -> None:
        if self.config.batch_tokens and self.objective.dataloader.compares_examples:
            raise InputError("--batch_tokens would change the number of negatives at every step; use --batch_size")
        for loader in self.loaders.values():
            self.model_config.check_length(loader.longest)
            if (self.config.batch_tokens or loader.longest) < loader.longest and self.objective.dataset.has_text:
                raise InputError(f"--batch_tokens {self.config.batch_tokens} is below a row's {loader.longest} tokens")
            if "tgt_seq_length" in self.objective.dataset.settings:
                self.model_config.check_length(loader.config.tgt_seq_length, "tgt_seq_length")
