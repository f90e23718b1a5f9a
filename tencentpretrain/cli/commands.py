"""The commands. Each imports its work when it runs, which keeps `--help` instant."""

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from tencentpretrain.config import data, groups, inactive, retrieval, run, tasks, tools
from tencentpretrain.config.options import Config
from tencentpretrain.config.settings import Settings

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


_ON_LINES = (tools.LinesConfig, *groups.RUN_MODEL)
_SAMPLER = (tools.SamplingConfig, *groups.RUN_MODEL)
_WORD_TABLE = (tools.WordTableConfig, data.EncodingConfig, *groups.TOKENIZER)

COMMANDS = {
    "build_vocab": Command(
        "Build a vocabulary from a corpus.", groups.BUILD_VOCAB, "tools.vocabularies:build_vocabulary"
    ),
    "preprocess": Command("Turn a corpus into a dataset.", groups.PREPROCESS, "workflows.preprocess:preprocess"),
    "pretrain": Command("Pre-train a model on a dataset.", groups.PRETRAIN, "trainer:train_and_validate"),
    "demo": Command("Pre-train a tiny model on Python's own documentation.", (run.DemoConfig,), "tools.demo:run_demo"),
    "info": Command("Describe a dataset, checkpoint, state or index.", (tools.InfoConfig,), "tools.info:describe"),
    "report": Command("Compare runs on one HTML page.", (tools.ReportConfig,), "tools.report:write_report"),
    "evaluate": Command(
        "Score a model on a dataset or a text.",
        (tools.EvaluateConfig, tools.LoadConfig, data.ReadingConfig, *groups.EXAMPLES, *groups.MODEL),
        "tools.evaluate:evaluate",
    ),
    "generate_lm": Command(
        "Continue prompts with a language model.", (tools.LinesConfig, *_SAMPLER), "tools.generate:generate_lm"
    ),
    "generate_seq2seq": Command(
        "Write targets with an encoder-decoder.",
        (tools.LinesConfig, *_SAMPLER, tools.TargetSideConfig),
        "tools.generate:generate_seq2seq",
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
        (tasks.TrainImageTokenizerConfig, *groups.TUNING),
        "workflows.finetune:finetune:image_tokenizer",
    ),
    "prepare_librispeech_data": Command(
        "List LibriSpeech's recordings in a table.",
        (tools.LibriSpeechConfig,),
        "tools.librispeech:prepare_librispeech_data",
    ),
    "build_index": Command(
        "Encode passages into an index.", (retrieval.IndexConfig, *groups.RETRIEVER), "retrieval.indexing:build_index"
    ),
    "search": Command(
        "Find the passages that answer queries.",
        (retrieval.QueryConfig, retrieval.LookupConfig, *groups.RETRIEVER),
        "retrieval.search:search",
    ),
    "evaluate_retriever": Command(
        "Score a retriever on questions, beside BM25.",
        (retrieval.QuestionsConfig, *groups.RETRIEVER),
        "retrieval.evaluate:evaluate_retriever",
    ),
    "convert_from_huggingface": Command(
        "Save a Hugging Face model as a checkpoint.", (tools.ConvertConfig,), "tools.convert:convert_from_huggingface"
    ),
    "convert_to_huggingface": Command(
        "Save a checkpoint as a Hugging Face folder.",
        (tools.ConvertConfig, run.ModelRunConfig, *groups.TOKENIZER, *groups.MODEL),
        "tools.convert:convert_to_huggingface",
    ),
    "convert_model_into_blocks": Command(
        "Cut a checkpoint into shards.",
        (tools.ConvertConfig, tools.BlocksConfig),
        "tools.convert:convert_model_into_blocks",
    ),
    "convert_tencentpretrain_from_old_to_new": Command(
        "Rename UER-py's keys.", (tools.RenameConfig,), "tools.convert:copy_checkpoint"
    ),
    "merge_lora": Command("Fold a LoRA adapter into its base.", (tools.MergeConfig,), "tools.convert:merge_lora"),
    "average_models": Command("Average checkpoints.", (tools.AverageConfig,), "tools.convert:average_models"),
    "extract_features": Command(
        "Turn each line into a vector.", (*_ON_LINES, tools.FeaturesConfig), "tools.features:extract_features"
    ),
    "cloze_test": Command(
        "Fill in a masked token of each line.", (*_ON_LINES, tools.ClozeConfig), "tools.features:cloze_test"
    ),
    "topn_words_dep": Command(
        "List the nearest words in context.",
        (tools.NeighboursConfig, tools.CandidatesConfig, *groups.RUN_MODEL),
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
        ("finetune", f"Fine-tune {what}.", training, groups.FINETUNE, "workflows.finetune:finetune"),
        ("infer", f"Predict with {what}.", inference, groups.PREDICT, "tools.predict:predict"),
    ):
        if own is not None:
            kept = (kind for kind in common if not any(issubclass(other, kind) for other in own))
            COMMANDS[f"{verb} {name}"] = Command(summary, (*own, *kept), f"{work}:{name}")


_SCORES, _SOFT = tasks.ScoresConfig, tasks.SoftTargetsConfig
_add_task("classifier", "a classifier of texts or pairs", (_SOFT,), (_SCORES,))
_add_task("classifier_cv", "a classifier per fold", (tasks.FoldsConfig, _SOFT), (tasks.PredictFoldsConfig, _SCORES))
_add_task("classifier_grid", "classifiers over a grid of settings", (tasks.GridConfig, _SOFT), None)
_add_task("classifier_mt", "a classifier of several tasks", (tasks.MultitaskConfig,), (_SCORES,))
_add_task("classifier_multi_label", "a classifier that gives any number of labels", (), (_SCORES,))
_add_task("classifier_siamese", "a classifier of pairs that are encoded apart", (), (_SCORES,))
_add_task(
    "classifier_prompt", "a classifier that fills in a prompt", (tasks.PromptConfig,), (tasks.PromptConfig, _SCORES)
)
_add_task("regression", "a scorer of texts or pairs", (), ())
_add_task("dbqa", "a ranker of answers", (_SOFT,), None)
_add_task("simcse", "sentence vectors", (tasks.SimcseConfig,), None)
_add_task("ner", "a tagger", (tasks.TagsConfig,), (tasks.TagsConfig,))
_add_task("cmrc", "a reader that points at answers", (tasks.WindowsConfig,), (tasks.WindowsConfig,))
_add_task("c3", "a reader that picks answers", (tasks.ChoicesConfig,), (tasks.ChoicesConfig,))
_add_task("chid", "a reader that picks idioms", (tasks.IdiomAnswersConfig,), (tasks.IdiomsConfig,))
_add_task("text2text", "an encoder-decoder", *[(tasks.TextToTextConfig, data.TargetTokenizerConfig)] * 2)
_add_task("retriever", "a retriever", (tasks.RetrieverConfig,), None)
_add_task("image_classifier", "a classifier of images", (), (_SCORES,))
_add_task("zero_shot", "a clip model, which classifies images by name", None, (tasks.ZeroShotConfig,))
_add_task("speech2text", "a speech recogniser", (tasks.SpeechConfig,), (tasks.TranscribeConfig,))

_SWEEPS = {"finetune classifier_cv": "cross_validate", "infer classifier_cv": "predict_with_folds"}
for _name, _work in (_SWEEPS | {"finetune classifier_grid": "search_grid"}).items():
    COMMANDS[_name] = COMMANDS[_name]._replace(work=f"workflows.sweeps:{_work}")

# The original has twins of some scripts for DeepSpeed.
for _name in ("finetune classifier", "finetune classifier_mt"):
    COMMANDS[f"{_name}_deepspeed"] = COMMANDS[_name]._replace(
        summary=f"The same as {_name} --deepspeed.", implied={"deepspeed": True}
    )
for _name in ("infer classifier", "infer classifier_mt", "generate_lm", "generate_seq2seq"):
    COMMANDS[f"{_name}_deepspeed"] = COMMANDS[_name]._replace(
        summary=f"The same as {_name}.", kinds=(*COMMANDS[_name].kinds, inactive.InactiveEngineConfig)
    )
