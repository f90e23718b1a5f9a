"""Settings of the commands in scripts/."""

from tencentpretrain.config.data import TargetTokenizerConfig
from tencentpretrain.config.options import MAX_SEED, REQUIRED, Config, option
from tencentpretrain.config.run import ModelRunConfig


class LoadConfig(ModelRunConfig):
    """Model"""

    load_model_path: str | None = option(None, "checkpoint, Hugging Face folder or hf:NAME (required)")
    batch_size: int = option(64, "texts per batch", minimum=1, maximum=10_000_000)
    seq_length: int = option(128, "most tokens in a text", minimum=2)


class LinesConfig(Config):
    """Input and output"""

    test_path: str = option(REQUIRED, "file with a text per line")
    prediction_path: str = option(REQUIRED, "file to write", writes="file")


class SamplingConfig(Config):
    """Generation"""

    max_new_tokens: int | None = option(None, "most tokens to add, in place of the length limit", minimum=1)
    greedy: bool = option(False, "always take the likeliest token")
    beam_width: int = option(1, "search with this many beams instead of sampling", minimum=1, maximum=10_000)
    length_penalty: float = option(
        1.0, "a beam's score is divided by its length to this power", minimum=-10, maximum=10
    )
    temperature: float = option(1.0, "divides the logits; 0 is greedy", minimum=0)
    top_k: int = option(70, "sample among this many tokens; 0 is all", minimum=0)
    top_p: float = option(0.0, "and among the fewest whose mass exceeds this; 0 is off", minimum=0, maximum=1)
    repetition_penalty: float = option(1.0, "above 1, tokens that the text already has are less likely", minimum=0.01)
    seed: int = option(7, "seed of the sampling", minimum=0, maximum=MAX_SEED)

    @property
    def is_greedy(self) -> bool:
        """Whether only the likeliest token can be drawn."""
        return self.greedy or self.temperature == 0 or self.top_k == 1


class TargetSideConfig(TargetTokenizerConfig):
    """Target side (without --tgt_vocab_path, the source's tokenizer serves)"""

    tgt_tokenizer: str | None = option(None, "as --tokenizer")  # type: ignore[assignment]
    tgt_seq_length: int = option(128, "most tokens in a target", minimum=2)


class EvaluateConfig(Config):
    """What to score (one of these)"""

    dataset_path: tuple[str, ...] | None = option(None, "datasets from preprocess.py, or Megatron's files")
    corpus_path: tuple[str, ...] = option((), "text, in the format of the model's objective")
    test_path: tuple[str, ...] = option((), "the same as --corpus_path")


class FeaturesConfig(Config):
    """Features"""

    normalize: bool = option(False, "scale each vector to length one; sentence-transformers models say whether to")
    whitening_size: int | None = option(None, "keep this many whitened principal components", minimum=1)


class ClozeConfig(Config):
    """Cloze test"""

    topn: int = option(10, "answers to list", minimum=1)
    seed: int = option(7, "picks the token to hide in a line that has no mask token", minimum=0, maximum=MAX_SEED)


class NeighboursConfig(Config):
    """Nearest words"""

    test_path: str = option(REQUIRED, "a word per line; in context: word TAB sentence")
    topn: int = option(15, "neighbours to list", minimum=1)


class CandidatesConfig(Config):
    """Candidates"""

    cand_vocab_path: str | None = option(None, "words to try in the sentence (default: the whole vocabulary)")


class WordTableConfig(Config):
    """Word table"""

    load_model_path: str = option(REQUIRED, "checkpoint, Hugging Face folder or hf:NAME")


class EmbeddingsConfig(Config):
    """Output"""

    word_embedding_path: str = option(REQUIRED, "word2vec text file to write", writes="file")


class ResultConfig(Config):
    """Every command whose output is costly to make again has this."""

    overwrite: bool = option(False, "delete an earlier result at the output path, instead of moving it aside")


class ConvertConfig(ResultConfig):
    """Conversion"""

    input_model_path: str = option(REQUIRED, "checkpoint, Hugging Face folder or hf:NAME")
    output_model_path: str = option(REQUIRED, "file to write", writes="result")


class ToFolderConfig(ConvertConfig):
    """Conversion"""

    output_model_path: str = option(REQUIRED, "folder to write", writes="folder")


class ExportConfig(ToFolderConfig):
    """Conversion"""

    dtype: str = option("fp32", "type of the weights; only fp32 is exact", choices=("fp32", "bf16", "fp16"))


class OnnxConfig(ToFolderConfig):
    """Conversion"""

    int8: bool = option(False, "store the matrices in 8 bits: a quarter of the size, and faster on a CPU")


class PeftConfig(ToFolderConfig):
    """Conversion"""

    input_model_path: str = option(REQUIRED, "LoRA adapter, or else its base")


class GgufConfig(ConvertConfig):
    """Conversion"""

    dtype: str = option("fp32", "type of the matrices; only fp32 is exact", choices=("fp32", "bf16", "fp16", "q8_0"))


class RenameConfig(ConvertConfig):
    """Conversion"""

    input_model_path: str = option("models/input_model.bin", "checkpoint with UER-py's names")
    output_model_path: str = option("models/output_model.bin", "file to write")
    config_path: str | None = option(None, needless="the names show what they are")


class BlocksConfig(Config):
    """Shards"""

    block_size: int = option(10, "a shard is closed once it has this many times 500 million weights", minimum=0)


class AverageConfig(ResultConfig):
    """Averaging"""

    model_list_path: tuple[str, ...] = option(REQUIRED, "checkpoints of one architecture")
    output_model_path: str = option(REQUIRED, "file to write", writes="result")


class DiffVocabConfig(Config):
    """Vocabularies"""

    vocab_1: str = option(REQUIRED, "vocabulary file, tokenizer.json or hf:NAME")
    vocab_2: str = option(REQUIRED, "another")


class AdaptVocabConfig(ResultConfig):
    """Changing the vocabulary"""

    old_model_path: str = option(REQUIRED, "checkpoint, Hugging Face folder or hf:NAME")
    old_vocab_path: str | None = option(None, "its vocabulary, if it carries none")
    new_vocab_path: str = option(REQUIRED, "vocabulary file, tokenizer.json or hf:NAME")
    new_model_path: str = option(REQUIRED, "file to write", writes="result")
    seed: int = option(7, "seed of the new tokens' vectors", minimum=0, maximum=MAX_SEED)


class DrawConfig(Config):
    """Captions (one of the first two) and pictures"""

    text: str | None = option(None, "what to draw")
    test_path: str | None = option(None, "file with a caption per line")
    samples_num: int = option(1, "pictures per caption", minimum=1, maximum=1_000_000)
    output_dir: str = option(".", "folder for output-0.png, output-1.png and so on")


class Talk2FaceConfig(Config):
    """Talk2Face"""

    prompt: str = option("to_attributes", "what to write", choices=("to_attributes", "to_caption", "to_image"))
    text_prefix_path: str | None = option(None, "file whose first line describes a face", when={"prompt": "to_image"})
    image_prefix_path: str | None = option(None, "image to describe", when={"prompt": ("to_attributes", "to_caption")})
    samples_num: int = option(10, "pictures or descriptions to sample", minimum=1, maximum=1_000_000)
    output_dir: str = option(".", "folder for output-0.jpg and so on", when={"prompt": "to_image"})
    seq_length: int = option(48, "most tokens of text", minimum=2)


class LibriSpeechConfig(Config):
    """LibriSpeech"""

    input_path: str = option(REQUIRED, "folder of the corpus, or of one of its parts")
    output_file: str = option(REQUIRED, "table to write", writes="file")
    add_column: bool = option(False, "add the lower-cased transcripts")
    sample_ratio: float = option(1.0, "share of the recordings to list", minimum=0, maximum=1)
    ext: str = option("flac", "suffix of the recordings")
    seed: int = option(7, "seed of that sample", minimum=0, maximum=MAX_SEED)


class MergeConfig(ResultConfig):
    """Merging"""

    load_model_path: str = option(
        REQUIRED, "the adapter, or else its base", also=("pretrained_model_path", "input_model_path")
    )
    lora_pretrained_model_path: str | None = option(None, "the adapter, if the former is its base")
    output_model_path: str = option(REQUIRED, "file to write", writes="result")
    lora_alpha: int = option(16, "what the original trained it with; our adapters carry theirs", minimum=1)
    lora_r: int = option(8, needless="an adapter's shapes show its rank")


class InfoConfig(Config):
    """Description"""

    path: str = option(REQUIRED, "dataset, checkpoint, hf:NAME, .state folder or index", is_positional=True)
    examples_num: int = option(3, "examples or passages to show", minimum=0)
    vocab_path: str | None = option(None, "vocabulary to decode a dataset that carries none")


class ReportConfig(Config):
    """Report"""

    run_paths: tuple[str, ...] = option(REQUIRED, "each run's --output_model_path", is_positional=True)
    output_path: str = option("report.html", "page to write", writes="file")
