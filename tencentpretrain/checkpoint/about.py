"""What a checkpoint says about itself. On disk it is a plain dict; the original's files have none."""

from typing import Any, TypedDict


class CheckpointAbout(TypedDict, total=False):
    """Everything besides the weights that using a model needs."""

    version: int
    config: dict[str, Any]  # A ModelConfig.
    settings: dict[str, Any]  # Other settings that the model was trained for, such as seq_length.
    pretrained_lengths: dict[str, int]  # Its seq_length and tgt_seq_length in pre-training, at which it is scored.
    tokenizer: dict[str, Any]
    tgt_tokenizer: dict[str, Any]
    vqgan: dict[str, Any]  # Where the image tokenizer is, and its fingerprint.
    vq_arguments: dict[str, Any]  # The model is itself an image tokenizer.
    base: dict[str, str]  # An adapter's base: its path and fingerprint.
    new_tokens: list[list[int]]  # And the tokens that it adds to that base; see new_tokens.py.
    began_on: str  # The date that a chat template was given in training.
    data_processor: str
    task: str
    labels: list[Any]  # Names; for several tasks, a list of names for each.
    problem_type: str
    columns: dict[str, bool] | None  # The input columns, and whether every training row had each.
    column_names: dict[str, str]  # What the training table called our columns, where that differs.
    prompt: dict[str, Any]
    is_strict_bio: bool
    sentence: dict[str, Any]  # How it makes a text a vector: pooling, normalize, seq_length, similarity and prompts.
    lacks_sentence_modules: bool
    sentence_fault: str  # The modules or keys that it lacks.
    has_sigmoid: bool  # Whether a cross-encoder passes its score through one.
    token_ids: dict[str, Any]  # Those in the config.json of an imported model.
    generation: dict[str, Any]  # Its generation_config.json.
