"""Settings of single fine-tuning tasks."""

from tencentpretrain.config.options import REQUIRED, Config, option
from tencentpretrain.config.run import FinetuneConfig, PredictConfig

_ADVERSARY = {"use_adv": True}
_NEGATIVES = {"train_with_neg": True}


class ScoresConfig(Config):
    """More columns"""

    output_logits: bool = option(False, "add a column of logits")
    output_prob: bool = option(False, "add a column of probabilities")


class ClassWeightsConfig(Config):
    """Unbalanced classes"""

    class_weights: str = option(
        "none", "balanced gives every class the same share of the loss", choices=("none", "balanced")
    )


class EntitiesConfig(Config):
    """Raw text"""

    output_entities: bool = option(False, "read raw text, and write its entities with start, end, label and score")


class OffsetsConfig(Config):
    """More columns"""

    output_offsets: bool = option(False, "give each answer with its start, end and score")


class RetrieverConfig(FinetuneConfig):
    """Fine-tuning a retriever"""

    train_path: str = option(
        REQUIRED, "table of query and passage, BEIR's folder or its qrels, or DPR or SQuAD JSON", also=("train_data",)
    )
    dev_path: str | None = option(
        None, "the same, to pick the best model; else the last is saved", also=("valid_data",)
    )
    dev_fraction: float = option(0.0, "without it, share of the questions to hold out", minimum=0, maximum=0.5)
    seq_length: int = option(
        256, "most tokens in a text; checkpoints carry theirs", minimum=5, also=("retriever_seq_length",)
    )
    hard_negatives: int = option(0, "mine this many per question with the starting model", minimum=0, maximum=1000)
    train_with_neg: bool = option(False, "each question brings hard negatives of the file's own")
    train_hard_neg: int = option(
        0, "how many; ordinary negatives fill a shortfall", minimum=0, maximum=100_000, when=_NEGATIVES
    )
    val_av_rank_hard_neg: int = option(30, "hard negatives that each dev question adds to the pool", minimum=0)
    val_av_rank_other_neg: int = option(30, "and ordinary ones", minimum=0)


class TextToTextConfig(Config):
    """Writing"""

    tgt_seq_length: int = option(32, "most tokens in a target; checkpoints carry theirs", minimum=2)
    beam_width: int = option(1, "search with this many beams; 1 is greedy", minimum=1, maximum=10_000)


class SpeechConfig(TextToTextConfig):
    """Transcripts"""

    tgt_seq_length: int = option(50, "most tokens in a transcript", minimum=2)


class TranscribeConfig(TextToTextConfig):
    """Transcripts"""

    tgt_seq_length: int = option(100, "most tokens in a transcript; checkpoints carry theirs", minimum=2)
    beam_width: int = option(10, "search with this many beams; 1 is greedy", minimum=1, maximum=10_000)


class ZeroShotConfig(ScoresConfig):
    """Classes (one of the first two)"""

    class_names: tuple[str, ...] = option((), "their names")
    label2id_path: str | None = option(None, "JSON object from each name to its number")
    templates: tuple[str, ...] = option(("a photo of a {}",), "captions, whose vectors are averaged; {} is the name")


class TrainImageTokenizerConfig(FinetuneConfig):
    """Training an image tokenizer"""

    config_path: str = option("vqvae/tiny", "JSON config with the image's size, patch_size, hidden_size and layers_num")
    output_model_path: str = option(REQUIRED, "file to write, for --vqgan_model_path")
    train_path: str = option(REQUIRED, "table with a path column, or a folder of images")
    dev_path: str | None = option(None, "the same, to pick the best; else the last is saved")
    dev_fraction: float = option(0.0, "without it, share of the images to hold out", minimum=0, maximum=0.5)
    image_vocab_size: int = option(256, "codes, a power of 2", minimum=4, maximum=1 << 16)


class AdversaryConfig(Config):
    """Adversarial training"""

    use_adv: bool = option(False, "also train with the embedding's weights pushed the worst way")
    adv_type: str = option("fgm", "one push, or several", choices=("fgm", "pgd"), when=_ADVERSARY)
    fgm_epsilon: float = option(1e-6, "length of the push, per tensor", minimum=0, when=_ADVERSARY)
    pgd_k: int = option(3, "pushes", minimum=1, maximum=10_000, when=_ADVERSARY)
    pgd_epsilon: float = option(1.0, "most length of their sum", minimum=0, when=_ADVERSARY)
    pgd_alpha: float = option(0.3, "length of each", minimum=0, when=_ADVERSARY)


class SoftTargetsConfig(Config):
    """Soft targets"""

    soft_targets: bool = option(False, "also learn a teacher's scores, in the training table's column logits")
    soft_alpha: float = option(0.5, "weight of their squared error", minimum=0, maximum=1, when={"soft_targets": True})


class FoldsConfig(FinetuneConfig):
    """Cross-validation"""

    output_model_path: str = option("models/classifier_model.bin", "fold i is saved with -fold_i before the suffix")
    dev_path: str | None = option(None, refused="each fold is a dev set")
    dev_fraction: float = option(0.0, refused="each fold is a dev set")
    test_path: str | None = option(None, refused="run_classifier_cv_infer.py predicts with all folds")
    train_features_path: str = option(
        REQUIRED, ".npy file for each row's probabilities, from the model that held it out", writes="file"
    )
    folds_num: int = option(5, "folds, of consecutive rows", minimum=2, maximum=100_000)


class PredictFoldsConfig(PredictConfig):
    """Prediction with every fold's model"""

    prediction_path: str | None = option(None, "also write a table of labels")  # type: ignore[assignment]
    test_features_path: str = option(
        REQUIRED, ".npy file for the probabilities, averaged over the folds", writes="file"
    )
    folds_num: int = option(5, "folds; checkpoints carry it", minimum=1, maximum=100_000)


class GridConfig(Config):
    """Grid search"""

    batch_size_list: tuple[int, ...] = option((32, 64), "batch sizes to try", minimum=1, maximum=10_000_000)
    learning_rate_list: tuple[float, ...] = option((3e-5, 1e-4, 3e-4), "rates to try", minimum=0)
    epochs_num_list: tuple[int, ...] = option((3, 5, 8), "lengths to try", minimum=1)


class MultitaskConfig(FinetuneConfig):
    """Fine-tuning on several tasks"""

    dataset_path_list: tuple[str, ...] = option((), "a folder per task, with train.tsv and dev.tsv (required)")
    output_model_path: str = option("models/multitask_classifier_model.bin", "where the model is saved")
    train_path: str | None = option(None, refused="use --dataset_path_list")  # type: ignore[assignment]
    dev_path: str | None = option(None, refused="use --dataset_path_list")
    dev_fraction: float = option(0.0, refused="each folder has its dev.tsv")
    test_path: str | None = option(None, refused="use run_classifier_mt_infer.py")
    soft_targets: bool = option(False, refused="the tasks' tables have no common classes to be scored")
    soft_alpha: float = option(0.5, needless="there are no soft targets")


class PromptConfig(Config):
    """Prompt (checkpoints carry theirs)"""

    prompt_path: str = option("models/prompts.json", "JSON object of prompts, each with a template and answer_words")
    prompt_id: str = option("chnsenticorp_char", "which of them")


class SimcseConfig(FinetuneConfig):
    """SimCSE"""

    dev_path: str | None = option(None, "scored pairs that pick the best model; else the last is saved")
    dev_fraction: float = option(0.0, refused="the training rows have no scores; give --dev_path")
    temperature: float = option(0.05, "divides the cosines", minimum=1e-4)
    eval_steps: int | None = option(200, "steps between validations", minimum=1)


class TagsConfig(Config):
    """Tags"""

    label2id_path: str | None = option(None, "JSON object from tag to id (default: the tags of the training file)")


class WindowsConfig(Config):
    """Passages and answers"""

    doc_stride: int = option(128, "most tokens from one window's start to the next's", minimum=1)
    empty_answer_margin: float | None = option(
        None,
        "answer nothing if that beats every span by this log-probability; checkpoints carry theirs "
        "(default: 0 after training on unanswerable questions, else always answer)",
    )


class ChoicesConfig(Config):
    """Choices"""

    max_choices_num: int = option(4, "what the original filled a question's choices up to", minimum=1, maximum=10_000)


class IdiomsConfig(Config):
    """Idioms"""

    max_choices_num: int = option(10, needless="every candidate is scored, and no others")


class IdiomAnswersConfig(IdiomsConfig):
    """Answers"""

    train_answer_path: str = option(REQUIRED, "JSON object from each blank to its candidate's number")
    dev_answer_path: str | None = option(None, "the same for --dev_path")
    test_answer_path: str | None = option(None, "and for --test_path")
