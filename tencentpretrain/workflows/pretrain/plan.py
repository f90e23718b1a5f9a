"""Resolve and check everything about a pre-training run, before any weight is allocated."""

import dataclasses
import logging
from itertools import chain
from pathlib import Path

import torch

from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.data import FolderConfig
from tencentpretrain.config.options import options_of
from tencentpretrain.config.run import PretrainConfig
from tencentpretrain.config.settings import Settings, Source
from tencentpretrain.data.labels import LabelSet
from tencentpretrain.data.legacy import LegacyDataset
from tencentpretrain.errors import InputError
from tencentpretrain.loading.heads import CLASS_LAYERS, labels_of_stored_head
from tencentpretrain.loading.model_config import check_inputs, settle_model_config
from tencentpretrain.loading.towers import choose_towers
from tencentpretrain.loading.weights import starting_model
from tencentpretrain.model import Model
from tencentpretrain.objectives import str2objective
from tencentpretrain.training import Job
from tencentpretrain.workflows.distillation import Distillation
from tencentpretrain.workflows.notices import note_export_fault
from tencentpretrain.workflows.preprocess import image_folder_dataset
from tencentpretrain.workflows.pretrain import datasets, mixing
from tencentpretrain.workflows.pretrain.default_config import choose_default_config
from tencentpretrain.workflows.pretrain.fit import check_fit, choose_targets
from tencentpretrain.workflows.pretrain.length import RunLength
from tencentpretrain.workflows.recipe import choose_recipe, describe_tokenizers, lengths_of, with_image_tokenizer
from tencentpretrain.workflows.resume import inheritable
from tencentpretrain.workflows.run_setup import open_run

logger = logging.getLogger(__name__)


class PretrainPlan:
    """A run with its data opened and every setting settled."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings = settings
        self.run = open_run(settings, device, trains_adapters=True, choose_config=choose_default_config)
        self.source, self.optim = self.run.source, self.run.engine_plan.optim
        mixing.settle_weights(settings)
        self.config = settings.build(PretrainConfig)
        self.ranks = self.run.engine_plan.shape.data
        opened = self._open_datasets()
        data = datasets.settle_data_config(settings, opened["train"])
        self.objective = str2objective[data.data_processor]
        stored_files = [(dataset.path, dataset.about) for own in opened.values() for dataset in own]
        self.recipe = choose_recipe(settings, data, self.objective.dataset, [*stored_files, self.source.stored])
        self.datasets = {
            split: [datasets.arranged(dataset, self.objective, self.recipe) for dataset in own]
            for split, own in opened.items()
        }
        self._is_relabelled = False
        self.model_config = self._settle_model()
        self.run.check_model(self.model_config)
        note_export_fault(self.model_config)
        parts = datasets.split_datasets(self.datasets, self.config, self.objective.dataset.least_documents)
        self.corpus_loaders = {
            split: datasets.build_loaders(own, split, self.objective, self.recipe) for split, own in parts.items()
        }
        self.loaders = {split: datasets.mixed(own) for split, own in self.corpus_loaders.items()}
        global_batch = self.config.batch_size * self.config.accumulation_steps * self.ranks
        self.order = mixing.choose_order(self.loaders["train"], self.config, global_batch)
        self._check_lengths()
        longest = max(loader.longest for loader in chain.from_iterable(self.corpus_loaders.values()))
        self.distillation = Distillation(
            settings, self.run.engine_plan, self.model_config, self.recipe.tokenizer, longest
        )
        if self.config.batch_tokens and "valid" not in self.loaders:
            settings.mark_needless(["batch_size"], "--batch_tokens fills the batches")
        self.length = RunLength(settings, self.config, self.loaders["train"], self.order, self.run.files.state)
        self.config = self.length.config
        self.run.resume_check.check(self.identity, self.length.overruled)
        if (state := self.run.files.state) is not None:
            self.order = mixing.resume_order(self.order, state, int(self.length.done.examples))
        mixing.warn_of_repeats(self.shares)
        if "valid" not in self.loaders:
            settings.mark_needless(["eval_steps", "patience"], "there is no validation split")
        if not self._is_split:
            settings.mark_needless(["hold_out"], "there is no --split")
        elif all(isinstance(dataset, LegacyDataset) for dataset in self.datasets["train"]):
            settings.mark_needless(["hold_out"], "of the original's datasets, the last records are held out")

    @property
    def resolved(self) -> dict[str, object]:
        """The settings that a resumed run takes over."""
        values = inheritable(self.model_config, self.recipe.config, self.optim, self.config, self.distillation.config)
        for name in ("dataset_path", "valid_dataset_path"):  # As a user would write them.
            if len(values[name] or ()) == 1:
                values[name] = values[name][0]
        return values

    @property
    def identity(self) -> dict[str, object]:
        """What a resumed run may not change, by the name that an error gives it."""
        data = {name: getattr(self.recipe.config, name) for name in self.objective.dataset.settings}
        budget, batches = self.config.batch_tokens, self.config.accumulation_steps * self.ranks
        loaders = self.corpus_loaders
        return {
            "dataset": datasets.fingerprint(loaders["train"]),
            "validation dataset": datasets.fingerprint(loaders["valid"]) if "valid" in self.datasets else None,
            "split": [sum(loader.documents_num for loader in own) for own in loaders.values()],
            **({"hold_out": self.config.hold_out} if self._is_split else {}),
            "data_processor": self.recipe.config.data_processor,
            "seq_length": self.recipe.config.seq_length,
            **data,
            "batch_tokens and batches per update": [budget, batches] if budget else None,
            **self.distillation.identity,
            **self.run.resume_check.of(self.order, self.optim, self.model_config),
        }

    @property
    def shares(self) -> list[mixing.Share]:
        """How much the run draws from each dataset."""
        return mixing.shares_of(self.order, self.config.dataset_path, self.length.examples_in_all)

    def model(self) -> Model:
        """Build the model with its starting weights. On the meta device this checks them and allocates nothing."""
        fresh_heads = ["cls"] if self._is_relabelled else []
        model = starting_model(self.source, self.model_config, self.config.seed, self.config.deep_init, fresh_heads)
        check_fit(model, self.objective.trainer, self.recipe.config.data_processor)
        if self.model_config.use_lora and self.source.checkpoint is None:
            logger.warning("LoRA without --pretrained_model_path adapts a random model, which is not saved")
        self.settings.log_needless()
        return model

    def job(self) -> Job:
        """Start the engine, and return all that the Trainer needs."""
        config, recipe = self.config, self.recipe
        for share in self.shares:
            logger.info("%s by step %d", share, config.total_steps)
        engine = self.run.engine_class(self.run.engine_plan, self.model, pretraining=True)
        about: CheckpointAbout = describe_tokenizers(recipe) | {"data_processor": recipe.config.data_processor}
        about |= self.source.inherited(self.model_config) | self.source.base
        # Its config now says how it pools, and the examples of pre-training have no prompts.
        if self.objective.trainer.needs_dual and "prompts" in about.pop("sentence", {}):
            logger.warning("%s: is trained without its prompts, and so is used without them", self.source.stored[0])
        if recipe.labels is not None:
            about["labels"] = recipe.labels.names
        about["pretrained_lengths"] = lengths_of(recipe, self.objective.dataset)
        # Such a model is used as it is, and its later positions are untrained.
        if self.objective.trainer.needs_dual or recipe.image_tokenizer:
            about["settings"] = {"seq_length": recipe.config.seq_length}
        return Job(
            config=config,
            optim=self.optim,
            engine=engine,
            files=self.run.files,
            order=self.order,
            total_steps=config.total_steps,
            loaders=self.loaders,
            about=about,
            settings=self.resolved,
            identity=self.identity,
            keep_checkpoints=config.keep_checkpoints,
            batch_tokens=config.batch_tokens,
            teacher=self.distillation.teacher(),
        )

    @property
    def _is_split(self) -> bool:
        return any(self.config.shares[1:])

    @property
    def _has_folder(self) -> bool:
        return any(Path(path).is_dir() for path in self.config.dataset_path)

    def _open_datasets(self) -> dict[str, list[datasets.Opened]]:
        config = self.config
        if self._has_folder:  # A folder does not say what it is for.
            self.settings.add(Source.DATASET, {"data_processor": self.source.about.get("data_processor", "vit")}, "")
        train = (self._open(path, config.titles_data_path) for path in config.dataset_path)
        opened = {"train": datasets.sharing_tokenizers(train)}
        if config.valid_dataset_path:
            opened["valid"] = datasets.sharing_tokenizers(map(self._open, config.valid_dataset_path))
        if not self._has_folder:
            self.settings.mark_needless(options_of(FolderConfig), "the dataset is no folder of images")
        return opened

    def _open(self, path: str, titles: str | None = None) -> datasets.Opened:
        return image_folder_dataset(self.settings, path) if Path(path).is_dir() else datasets.open_dataset(path, titles)

    def _settle_model(self) -> ModelConfig:
        """Also tells the recipe what the loaders need to know of the model."""
        settings, builder, trainer = self.settings, self.objective.dataset, self.objective.trainer
        dataset, processor = self.datasets["train"][0], self.recipe.config.data_processor
        targets = choose_targets(settings, trainer, f"{dataset.path}, made with data_processor {processor},")
        if not trainer.honours_prefix_lm_loss:
            settings.mark_needless(["prefix_lm_loss"], "only llm_sft uses it")
        labels = self._find_labels() if "label" in builder.format.columns else None
        if labels is None and targets == trainer.targets:
            unused = ["labels_num"] if trainer.needs_dual else ["labels_num", "pooling"]
            settings.mark_needless(unused, f"data_processor {processor} has no class labels")
        recipe, decided = with_image_tokenizer(self.recipe, builder, self.source)
        if labels:
            decided["labels_num"] = len(labels)
        if trainer.needs_dual and len(trainer.reads) == 1:
            decided |= choose_towers(self.source)
        tgt_tokenizer = recipe.tgt_tokenizer if builder.has_target_tokenizer else None
        config = settle_model_config(self.source, recipe.tokenizer, tgt_tokenizer, target=targets, **decided)
        check_inputs(config, trainer.reads, f"data_processor {processor}")
        self.recipe = dataclasses.replace(recipe, prefix_lm_loss=config.prefix_lm_loss, labels=labels, model=config)
        return config

    def _find_labels(self) -> LabelSet:
        """Also decides whether a stored head is kept."""
        train = self.datasets["train"]
        own = datasets.labels_in(train)
        is_stated = self.settings.is_given("labels_num") or self.source.is_resumed
        count = self.settings["labels_num"] if is_stated else None
        if self.settings.build(FolderConfig).classes_fraction < 1 and self._has_folder:
            count = len(own)
            self.settings.mark_needless(["labels_num"], "the head has the classes that --classes_fraction keeps")
        stored = labels_of_stored_head(self.source, own, CLASS_LAYERS["cls"], count)
        labels = stored or datasets.as_classes(train, own, count)
        self._is_relabelled = stored is None and self.source.about.get("labels", labels.names) != labels.names
        return labels

    def _check_lengths(self) -> None:
        if self.config.batch_tokens and self.objective.dataloader.compares_examples:
            raise InputError("--batch_tokens would change the number of negatives at every step; use --batch_size")
        for loader in chain.from_iterable(self.corpus_loaders.values()):
            self.model_config.check_length(loader.longest)
            if (self.config.batch_tokens or loader.longest) < loader.longest and self.objective.dataset.has_text:
                raise InputError(f"--batch_tokens {self.config.batch_tokens} is below a row's {loader.longest} tokens")
            if "tgt_seq_length" in self.objective.dataset.settings:
                self.model_config.check_length(loader.config.tgt_seq_length, "tgt_seq_length")
