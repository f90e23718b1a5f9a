"""The commands. Each imports its work when it runs, which keeps `--help` instant."""

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from tencentpretrain.config import Settings, data, inactive, run, settings, tasks, tools
from tencentpretrain.config.options import Config

Kinds = tuple[type[Config], ...]


class Command(NamedTuple):
    summary: str
    kinds: Kinds
    work: str
    """A function that takes the Settings, as `module:name` and any words that it takes before them."""
    implied: Mapping[str, Any] = {}
    """Flags that its name stands for."""

    def run(self, given: Settings) -> None:
        module, name, *words = self.work.split(":")
        getattr(importlib.import_module(f"tencentpretrain.{module}"), name)(*words, given)


_ON_LINES = (tools.LinesConfig, *settings.RUN_MODEL)
_SAMPLER = (tools.SamplingConfig, *settings.RUN_MODEL)
_WORD_TABLE = (tools.WordTableConfig, data.EncodingConfig, *settings.TOKENIZER)

COMMANDS = {
    "build_vocab": Command(
        "Build a vocabulary from a corpus.", settings.BUILD_VOCAB, "data.vocabulary_builder:build_vocabulary"
    ),
    "preprocess": Command("Turn a corpus into a dataset.", settings.PREPROCESS, "pretraining.preprocess:preprocess"),
    "pretrain": Command("Pre-train a model on a dataset.", settings.PRETRAIN, "trainer:train_and_validate"),
    "demo": Command("Pre-train a tiny model on Python's own documentation.", (run.DemoConfig,), "demo:run_demo"),
    "evaluate": Command("Score a model on a dataset or a text.", settings.EVALUATE, "tools.evaluate:evaluate"),
    "generate_lm": Command(
        "Continue prompts with a language model.", settings.GENERATE_LM, "tools.generate:generate_lm"
    ),
    "generate_seq2seq": Command(
        "Write targets with an encoder-decoder.", settings.GENERATE_SEQ2SEQ, "tools.generate:generate_seq2seq"
    ),
    "generate_image": Command(
        "Draw captions with a dalle model.", (tools.DrawConfig, *_SAMPLER), "tools.pictures:generate_image"
    ),
    "generate_talk2face": Command(
        "Draw or describe faces with a Talk2Face model.",
        (tools.Talk2FaceConfig, *_SAMPLER),
        "tools.pictures:generate_talk2face",
    ),
    "train_image_tokenizer": Command(
        "Train a small image tokenizer for beit and dalle.",
        (tasks.TrainImageTokenizerConfig, *settings.TUNING),
        "tasks.finetune:finetune:image_tokenizer",
    ),
    "prepare_librispeech_data": Command(
        "List LibriSpeech's recordings in a table.",
        (tools.LibriSpeechConfig,),
        "tools.librispeech:prepare_librispeech_data",
    ),
    "build_index": Command("Encode passages into an index.", settings.BUILD_INDEX, "retrieval.indexing:build_index"),
    "search": Command("Find the passages that answer queries.", settings.SEARCH, "retrieval.search:search"),
    "evaluate_retriever": Command(
        "Score a retriever on questions, beside BM25.",
        settings.EVALUATE_RETRIEVER,
        "retrieval.evaluate:evaluate_retriever",
    ),
    "convert_from_huggingface": Command(
        "Save a Hugging Face model as a checkpoint.", (tools.ConvertConfig,), "tools.convert:convert_from_huggingface"
    ),
    "convert_to_huggingface": Command(
        "Save a checkpoint as a Hugging Face folder.", settings.EXPORT, "tools.convert:convert_to_huggingface"
    ),
    "convert_model_into_blocks": Command(
        "Cut a checkpoint into shards.",
        (tools.ConvertConfig, tools.BlocksConfig),
        "tools.convert:convert_model_into_blocks",
    ),
    "convert_tencentpretrain_from_old_to_new": Command(
        "Rename UER-py's keys.", (tools.RenameConfig,), "tools.convert:copy_checkpoint"
    ),
    "average_models": Command("Average checkpoints.", (tools.AverageConfig,), "tools.convert:average_models"),
    "extract_features": Command(
        "Turn each line into a vector.", (*_ON_LINES, tools.FeaturesConfig), "tools.features:extract_features"
    ),
    "cloze_test": Command(
        "Fill in a masked token of each line.", (*_ON_LINES, tools.ClozeConfig), "tools.features:cloze_test"
    ),
    "topn_words_dep": Command(
        "List the nearest words in context.",
        (tools.NeighboursConfig, tools.CandidatesConfig, *settings.RUN_MODEL),
        "tools.features:topn_words_dep",
    ),
    "topn_words_indep": Command(
        "List the nearest words in the word table.",
        (tools.NeighboursConfig, *_WORD_TABLE),
        "tools.words:topn_words_indep",
    ),
    "extract_embeddings": Command(
        "Write the word table as word2vec text.",
        (tools.EmbeddingsConfig, *_WORD_TABLE),
        "tools.words:extract_embeddings",
    ),
    "diff_vocab": Command("Compare two vocabularies.", (tools.DiffVocabConfig,), "tools.words:diff_vocab"),
    "dynamic_vocab_adapter": Command(
        "Move a model to another vocabulary.", (tools.AdaptVocabConfig,), "tools.words:dynamic_vocab_adapter"
    ),
}


def _add_task(name: str, what: str, training: Kinds | None, inference: Kinds | None) -> None:
    """None stands for no such command. A group given here replaces the common one that it derives from."""
    for verb, summary, own, common, work in (
        ("finetune", f"Fine-tune {what}.", training, settings.FINETUNE, "finetune:finetune"),
        ("infer", f"Predict with {what}.", inference, settings.PREDICT, "predict:predict"),
    ):
        if own is not None:
            kept = (kind for kind in common if not any(issubclass(other, kind) for other in own))
            COMMANDS[f"{verb} {name}"] = Command(summary, (*own, *kept), f"tasks.{work}:{name}")


_SCORES, _ADVERSARY, _TARGET_SIDE = tasks.ScoresConfig, inactive.InactiveClassifierConfig, data.TargetTokenizerConfig
_add_task("classifier", "a classifier of texts or pairs", (_ADVERSARY,), (_SCORES,))
_add_task("image_classifier", "a classifier of images", (_ADVERSARY,), (_SCORES,))
_add_task("zero_shot", "a clip model, which classifies images by name", None, (tasks.ZeroShotConfig,))
_add_task("text2text", "an encoder-decoder", *[(tasks.TextToTextConfig, _TARGET_SIDE)] * 2)
_add_task("speech2text", "a speech recogniser", (tasks.SpeechConfig,), (tasks.TranscribeConfig,))
_add_task("retriever", "a retriever", (tasks.RetrieverConfig,), None)

# The original has twins of some scripts for DeepSpeed.
COMMANDS["finetune classifier_deepspeed"] = COMMANDS["finetune classifier"]._replace(
    summary="The same as finetune classifier --deepspeed.", implied={"deepspeed": True}
)
for _name in ("infer classifier", "generate_lm", "generate_seq2seq"):
    COMMANDS[f"{_name}_deepspeed"] = COMMANDS[_name]._replace(
        summary=f"The same as {_name}.", kinds=(*COMMANDS[_name].kinds, inactive.InactiveEngineConfig)
    )
