"""The architecture: everything that `build_model` needs."""

import dataclasses
import math
from functools import partial
from typing import Any

from tencentpretrain.config.options import MAX_LAYERS, MAX_WIDTH, SET, Config, option, options_of
from tencentpretrain.errors import InputError, suggest

_PATCH_PARTS = ("patch", "masked_patch", "word_patch")
_WITH_PATCHES = {"embedding": (*_PATCH_PARTS, "dual")}
IMAGE_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # In the order of Pillow's numbers.
_IMAGE_STEPS = ("crop", "horizontal_flip", "color_jitter", "autoaugment", "center_crop", "normalize")
_AUDIO_STEPS = ("normalize_means", "normalize_vars", "ceptral_normalize")

# Each of these declares an option that has an effect only in models with that part.
_attention = partial(option, when={"encoder": ("transformer", "dual"), "decoder": "transformer"})
_transformer = partial(option, when={"encoder": ("transformer", "dual")})
_decoder = partial(option, when={"decoder": "transformer"})
_dual = partial(option, when={"encoder": "dual"})
_gated_cnn = partial(option, when={"encoder": ("gatedcnn", "dual")})
_lm = partial(option, when={"target": ("lm", "bilm")})
_ict = partial(option, when={"target": "ict"})
_rotary = partial(option, when={"rotary_position_embedding": True})
_disentangled = partial(option, when={"disentangled_attention": SET})
_vectors = partial(option, when={"target": ("ict", "vector")}, free_to_change=True)
_image = partial(option, when={**_WITH_PATCHES, "mask": "causal_with_prefix"})  # The latter is dalle.
_speech = partial(option, when={"embedding": "speech"})
_lora = partial(option, when={"use_lora": True}, free_to_change=True)


class ModelConfig(Config):
    """Model (usually set by the config file)"""

    # The five parts.
    embedding: tuple[str, ...] = option(("word",), "embedding parts to sum, such as word pos seg")
    encoder: str = option("transformer", "encoder, such as transformer, lstm or gatedcnn")
    tgt_embedding: tuple[str, ...] = _decoder(("word",), "embedding parts of the decoder")
    decoder: str | None = option(None, "decoder: transformer, or none", free_to_change=True)
    target: tuple[str, ...] = option(("mlm",), "heads whose losses are summed, such as mlm sp", free_to_change=True)

    # Sizes. A part asks with `require` for those that it needs.
    emb_size: int | None = option(None, "width of the embeddings", minimum=1, maximum=MAX_WIDTH)
    hidden_size: int | None = option(None, "width of the encoder and decoder", minimum=2, maximum=MAX_WIDTH)
    feedforward_size: int | None = _attention(
        None, "inner width of the feed-forward blocks", minimum=1, maximum=MAX_WIDTH
    )
    layers_num: int | None = option(None, "depth of the encoder", minimum=1, maximum=MAX_LAYERS)
    decoder_layers_num: int | None = _decoder(None, "depth of the decoder", minimum=1, maximum=MAX_LAYERS)
    heads_num: int | None = _attention(None, "attention heads", minimum=1, maximum=MAX_WIDTH)
    local_kv_heads_num: int | None = _attention(None, "key and value heads, if fewer", minimum=1, maximum=MAX_WIDTH)
    attention_head_size: int | None = option(
        None, "width of a head, if not hidden_size / heads_num", minimum=1, maximum=MAX_WIDTH
    )
    max_seq_length: int = option(512, "rows of the position table", minimum=1, maximum=1_000_000_000)
    labels_num: int | None = option(
        None,
        "classes of a classification head",
        minimum=1,
        maximum=10_000_000,
        also=("num_classes",),
        free_to_change=True,
    )
    vocab_size: int | None = option(None, "taken from the tokenizer", minimum=0, maximum=100_000_000)
    tgt_vocab_size: int | None = option(None, "taken from the target-side tokenizer", minimum=1, maximum=100_000_000)
    pad_id: int = option(0, "taken from the tokenizer", minimum=0)
    dropout: float = option(
        0.1, "rate of every dropout site", minimum=0, maximum=0.99, also=("hidden_dropout",), free_to_change=True
    )
    init_method_std: float = option(0.02, "deviation of the initial weights", minimum=0)
    zero_init_outputs: bool = option(False, "the last layer of each attention and feed-forward block starts at zero")
    init_method_xavier_uniform: bool = option(False, "start linear layers from Xavier's uniform distribution instead")

    # Embeddings.
    remove_embedding_layernorm: bool = option(False, "no norm after the embeddings")
    factorized_embedding_parameterization: bool = option(False, "project emb_size up to hidden_size")
    scale_embedding: bool = option(False, "multiply word vectors by sqrt(emb_size), as sinusoidalpos always does")
    segments_num: int = option(
        2, "token types; later segments share the last", minimum=1, maximum=MAX_WIDTH, when={"embedding": "seg"}
    )
    share_embedding: bool = _decoder(False, "one word table for encoder and decoder")
    tie_weights: bool = option(False, "the output layer is the word table; dual sides are one model")

    # Images.
    image_height: int = _image(
        256, "images are resized to this", minimum=1, maximum=16_384, also=("img_h",), free_to_change=True
    )
    image_width: int = _image(256, "and to this", minimum=1, maximum=16_384, also=("img_w",), free_to_change=True)
    img_dim: int | None = _image(None, "both of those at once", minimum=1, maximum=16_384, free_to_change=True)
    patch_size: int = option(16, "side of a patch", minimum=1, maximum=16_384, when=_WITH_PATCHES, also=("patch_dim",))
    channels_num: int = _image(3, "3 for colour, 1 for grey", minimum=1, maximum=4, also=("num_channels",))
    has_patch_bias: bool = _image(False, "a bias in the projection of patches")
    image_preprocess: tuple[str, ...] = _image(
        ("crop", "normalize"), "the first four augment, in training only", choices=_IMAGE_STEPS
    )
    image_crop_scale: float = _image(
        0.08, "least share of the area that crop keeps", minimum=0.001, maximum=1, free_to_change=True
    )
    image_resample: str = _image("bilinear", "filter for resizing", choices=IMAGE_FILTERS)
    image_resize: tuple[int, ...] = _image(
        (), "center_crop first scales to this shorter side, or height and width, if the frame is smaller", minimum=1
    )
    position_resample: str = _image(
        "bilinear", "filter for positions, if images change size", choices=("bilinear", "bicubic"), free_to_change=True
    )
    image_background: str = _image(
        "white",
        "what transparent pixels are laid on; none drops alpha, as for models that do not record this",
        choices=("white", "none"),
        free_to_change=True,
    )
    image_mean: tuple[float, ...] = _image((0.48145466, 0.4578275, 0.40821073), "what normalize subtracts")
    image_std: tuple[float, ...] = _image((0.26862954, 0.26130258, 0.27577711), "and divides by", minimum=1e-6)
    image_tokenizer: dict[str, Any] | None = _image(None, "image_vocab_size and frame_size, if a file does not say")

    # Speech.
    sampling_rate: int = _speech(16000, "recordings are resampled to this", minimum=1000, maximum=1_000_000)
    audio_feature_size: int = _speech(80, "mel bins; 1 is the raw waveform", minimum=1, maximum=1024)
    audio_preprocess: tuple[str, ...] = _speech(_AUDIO_STEPS, "the last turns on the others", choices=_AUDIO_STEPS)
    max_audio_frames: int = _speech(6000, "longest recording, in frames of 10 ms", minimum=1, free_to_change=True)
    conv_layers_num: int = _speech(2, "convolutions that each halve the length", minimum=1, maximum=16)
    conv_channels: tuple[int, ...] = _speech(
        (1024,), "their outputs; gated if the last is twice emb_size", minimum=1, maximum=MAX_WIDTH
    )
    conv_kernel_sizes: tuple[int, ...] = _speech((5, 5), "their taps", minimum=1, maximum=1024)
    exact_speech_length: bool = _speech(False, "keep the last frames, and convolve no padding, as transformers does")
    specaugment: dict[str, Any] | None = _speech(None, "masks and time warp for training", free_to_change=True)

    # Transformer layers.
    mask: str = _transformer(
        "fully_visible",
        "which tokens a token attends to",
        choices=("fully_visible", "causal", "causal_with_prefix"),
        aliases={"prefix": "causal_with_prefix"},
    )
    hidden_act: str | None = option(
        None, "activation: gelu, gelu_fast, quick_gelu, relu, relu_squared, silu, tanh, linear"
    )
    feed_forward: str = _attention("dense", "feed-forward block: dense or gated")
    layernorm: str = _attention("normal", "norm: normal, standard, standard_no_bias, t5 or rms")
    layernorm_eps: float = _attention(1e-6, "epsilon of that norm", minimum=0)
    layernorm_positioning: str = _attention(
        "post",
        "pre: on a block's input; output: on its output; sandwich: on both; post: after the residual is added",
        choices=("pre", "post", "sandwich", "output"),
    )
    relative_position_embedding: bool = _attention(False, "T5's bucketed attention bias")
    relative_attention_buckets_num: int = option(
        32, "buckets of that bias", minimum=4, maximum=MAX_WIDTH, when={"relative_position_embedding": True}
    )
    disentangled_attention: tuple[str, ...] = _transformer(
        (), "DeBERTa's scores of queries with distances, and of distances with keys", choices=("c2p", "p2c")
    )
    disentangled_span: int = _disentangled(512, "farthest distance that they tell apart", minimum=1, maximum=MAX_WIDTH)
    disentangled_buckets_num: int = _disentangled(
        0, "vectors for the distances each way; 0 is one for each", minimum=0, maximum=MAX_WIDTH
    )
    has_disentangled_layernorm: bool = _disentangled(False, "a norm on those vectors")
    has_disentangled_projections: bool = _disentangled(False, "they do not share those of queries and keys")
    input_conv_size: int = _transformer(
        0, "taps of a convolution beside the first layer; 0 is none", minimum=0, maximum=1023
    )
    input_conv_act: str = option("tanh", "its activation", when={"input_conv_size": SET})
    rotary_position_embedding: bool = _transformer(False, "rotate queries and keys by position")
    rotary_base: float = _rotary(10000.0, "base of the rotary frequencies", minimum=1)
    rotary_scaling: dict[str, Any] | None = _rotary(None, "transformers' rope_parameters: linear, llama3, yarn")
    local_attention_window: int | None = _transformer(None, "farthest key that a local layer sees", minimum=0)
    global_attention_every: int = option(3, "with that window, layers 0, N, 2N... stay global", minimum=1)
    local_attention_layers: tuple[int, ...] | None = option(
        None, "or the local layers by their numbers, from 0", minimum=0, maximum=MAX_LAYERS
    )
    local_rotary_base: float | None = _rotary(None, "rotary_base of the local layers", minimum=1)
    remove_local_rotary_scaling: bool = _rotary(False, "rotary_scaling leaves the local layers out")
    alibi_position_embedding: bool = _transformer(False, "ALiBi's linear attention bias")
    has_residual_attention: bool = _transformer(False, "attention scores accumulate over depth")
    remove_attention_scale: bool = _attention(False, "do not divide scores by sqrt(head size)")
    attention_scale: float | None = _attention(None, "or multiply them by this instead", minimum=0)
    qk_norm: bool = _attention(False, "scale each query and key to a root mean square of 1")
    qk_norm_gain: bool = option(False, "and then by learned gains, as in Qwen3", when={"qk_norm": True})
    qk_norm_across_heads: bool = option(False, "over all heads at once, as in OLMo 2", when={"qk_norm": True})
    remove_transformer_bias: bool = _attention(False, "no biases in attention and feed-forward")
    has_qkv_bias: bool = option(
        False, "keep the biases of queries, keys and values", when={"remove_transformer_bias": True}
    )
    remove_first_layernorm: bool = option(
        False, "no norm before the first attention", when={"layernorm_positioning": "pre"}
    )
    has_layer_scale: bool = option(
        False, "a learned gain on each block's output, as in DINOv2", when={"layernorm_positioning": ("pre", "post")}
    )
    parameter_sharing: bool = _transformer(False, "apply one layer layers_num times")

    # Other encoders.
    bidirectional: bool = option(False, "read both ways", when={"encoder": ("rnn", "lstm", "gru", "dual")})
    kernel_size: int | None = _gated_cnn(None, "taps of the gated convolutions", minimum=1, maximum=1024)
    block_size: int | None = _gated_cnn(None, "layers per residual block", minimum=1)
    stream_0: dict[str, Any] | None = _dual(None, "settings of a dual model's first side")
    stream_1: dict[str, Any] | None = _dual(None, "settings of its second side")
    remove_dual_layernorm: bool = _dual(False, "no second norm and dropout after each side's embedding")

    # Targets.
    pooling: str = option(
        "first", "how a text becomes one vector", choices=("mean", "max", "first", "last"), free_to_change=True
    )
    unweighted_pooling: bool = option(False, "the second segment does not count twice in pooling")
    cls_head: str = option(
        "tanh",
        "a classifier's hidden layer: by its activation; ModernBERT's; none; none but with a bias; or DINOv2's head",
        choices=("tanh", "relu", "gelu", "norm", "linear", "affine", "with_mean"),
        free_to_change=True,
    )
    mlm_act: str | None = option(None, "activation of the mlm head, if not hidden_act", when={"target": "mlm"})
    scale_output: bool = _lm(False, "divide states by sqrt(hidden_size) before the output layer")
    logit_softcap: float | None = option(
        None, "squash logits to within this by tanh", minimum=1e-3, when={"target": ("mlm", "lm", "bilm")}
    )
    has_lmtarget_bias: bool = _lm(False, "a bias in the language model's output layer")
    prefix_lm_loss: bool = _lm(False, "learn to predict the second segment only", free_to_change=True)
    label_smoothing: float | None = _lm(
        None, "share spread over other tokens", minimum=0, maximum=1, free_to_change=True
    )
    ignore_index: bool = _lm(False, "with label_smoothing, PAD targets cost nothing", free_to_change=True)
    projection: bool = option(False, "project both sides before comparing them", when={"target": "clr"})
    feature_size: int | None = option(
        None, "width of that projection", minimum=1, maximum=MAX_WIDTH, when={"projection": True}
    )

    labels_num_list: tuple[int, ...] = option(
        (),
        "classes of each task",
        minimum=1,
        maximum=10_000_000,
        when={"target": "classifier_mt"},
        free_to_change=True,
    )
    crf_target: bool = option(
        False, "a conditional random field over the tags", when={"target": "ner"}, free_to_change=True
    )

    # Retrievers.
    dense_sizes: tuple[int, ...] = _vectors((), "widths of the layers after the pooling", minimum=1, maximum=MAX_WIDTH)
    dense_acts: tuple[str, ...] = _vectors((), "and their activations")
    biencoder_shared_query_context_model: bool = _dual(False, "one tower for queries and passages")
    biencoder_projection_dim: int = _ict(
        0, "width of a linear layer after each tower; 0 is none", minimum=0, maximum=MAX_WIDTH
    )
    retriever_score_scaling: bool = _ict(False, "divide scores by sqrt(hidden_size)", free_to_change=True)
    retriever_temperature: float | None = _ict(None, "score by the cosine divided by this; 0 is off", minimum=0)
    retriever_report_topk_accuracies: tuple[int, ...] = _ict(
        (), "report top<k>_acc for each k", minimum=1, free_to_change=True
    )

    # LoRA.
    use_lora: bool = option(False, "train only low-rank adapters, and a task's head", free_to_change=True)
    lora_targets: tuple[str, ...] = _lora(
        ("query", "value"), "projections to adapt", choices=("query", "key", "value", "output", "gate", "up", "down")
    )
    lora_r: int = _lora(8, "rank of the adapters", minimum=1, maximum=MAX_WIDTH)
    lora_alpha: int = _lora(16, "adapters are scaled by lora_alpha / lora_r", minimum=1)
    lora_dropout: float = _lora(0.0, "dropout on the adapters' input", minimum=0, maximum=0.99)

    huggingface_type: str | None = option(None, "the model_type to export as, where several fit")
    plugin_options: dict[str, Any] | None = option(None, "free-form settings for parts from --plugins")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("embedding", "tgt_embedding", "target"):
            parts = getattr(self, name)
            if len(set(parts)) < len(parts) or not (parts or name == "target"):
                raise InputError(f"{name} must list at least one part, and each part once, not {list(parts)}")
        if (self.encoder == "dual") != ("dual" in self.embedding):
            raise InputError("the dual embedding and the dual encoder only work together")
        if self.encoder == "dual" and self.biencoder_shared_query_context_model:
            object.__setattr__(self, "tie_weights", True)
        if self.img_dim:
            for name, value in (("image_height", self.img_dim), ("image_width", self.img_dim), ("img_dim", None)):
                object.__setattr__(self, name, value)
        if self.reads_only_patches:  # Their number follows from the image's size.
            object.__setattr__(self, "max_seq_length", max(self.max_seq_length, self.patches_num))
        if self.heads_num and self.hidden_size and not self.attention_head_size and self.hidden_size % self.heads_num:
            raise InputError(f"heads_num {self.heads_num} does not divide hidden_size {self.hidden_size}")
        if self.heads_num and self.local_kv_heads_num and self.heads_num % self.local_kv_heads_num:
            raise InputError(f"local_kv_heads_num {self.local_kv_heads_num} does not divide heads_num {self.heads_num}")
        if self.local_attention_layers is not None and self.local_attention_window is None:
            raise InputError("local_attention_layers needs a local_attention_window")
        if self.layers_num and max(self.local_attention_layers or [0]) >= self.layers_num:
            raise InputError(f"local_attention_layers must be below layers_num {self.layers_num}")
        if len(self.dense_sizes) != len(self.dense_acts):
            raise InputError("dense_acts must name an activation for each of dense_sizes")
        object.__setattr__(self, "disentangled_attention", tuple(sorted(set(self.disentangled_attention))))
        if self.disentangled_attention or self.input_conv_size:
            self._check_deberta()

    def _check_deberta(self) -> None:
        if self.mask != "fully_visible" or self.local_kv_heads_num not in (None, self.heads_num):
            raise InputError(
                "disentangled_attention and input_conv_size need the mask fully_visible, and all key heads"
            )
        if self.input_conv_size and self.input_conv_size % 2 == 0:
            raise InputError(f"input_conv_size (conv_kernel_size) must be odd, not {self.input_conv_size}")
        if self.disentangled_buckets_num and not 0 < self.disentangled_buckets_num // 2 < self.disentangled_span - 1:
            raise InputError("disentangled_buckets_num (position_buckets) must be from 2 to twice disentangled_span")

    @property
    def local_layers(self) -> list[int]:
        """The numbers of the encoder's layers that see only nearby tokens."""
        if self.local_attention_window is None:
            return []
        if self.local_attention_layers is not None:
            return sorted(set(self.local_attention_layers))
        return [number for number in range(self.require("layers_num")) if number % self.global_attention_every]

    @property
    def reads_only_patches(self) -> bool:
        """Whether the input is an image alone."""
        return "patch" in self.embedding or "masked_patch" in self.embedding

    @property
    def has_only_language_heads(self) -> bool:
        """Whether the model has no head but those of pre-training on text, which leave its body's use open."""
        return set(self.target) <= {"mlm", "sp", "lm"}

    @property
    def patch_grid(self) -> tuple[int, int]:
        """The rows and columns of patches in an image."""
        return self.image_height // self.patch_size, self.image_width // self.patch_size

    @property
    def patches_num(self) -> int:
        """The length of an image as a sequence, with the class token."""
        return 1 + math.prod(self.patch_grid)

    @property
    def input_kind(self) -> str:
        """What the embedding reads: text, or the part that reads something else."""
        return next((part for part in self.embedding if part in (*_PATCH_PARTS, "speech", "dual")), "text")

    def require(self, name: str) -> Any:
        """Return the value of a setting that has no default."""
        value = getattr(self, name)
        if value is None:
            raise InputError(f"this model needs {name}, which neither the config nor a flag sets")
        return value

    def side(self, index: int) -> "ModelConfig":
        """Return one side of a dual model: these settings overlaid with `stream_<index>`."""
        overlay = self.require(f"stream_{index}")
        known = options_of(ModelConfig)
        for key in overlay:
            if key not in known:
                raise InputError(f"stream_{index} has the unknown key {key!r}{suggest(key, known)}")
        # The tokenizer decides these two, whatever a stock config says.
        fixed = {"vocab_size": self.vocab_size, "pad_id": self.pad_id} if self.vocab_size is not None else {}
        side = dataclasses.replace(self, **overlay | fixed | {"stream_0": None, "stream_1": None})
        if side.encoder == "dual":
            raise InputError(f"stream_{index} must name its own embedding and encoder")
        return side

    @property
    def sides(self) -> list["ModelConfig"]:
        """Both sides of a dual model; of any other, the model itself."""
        return [self.side(0), self.side(1)] if self.encoder == "dual" else [self]

    def check_length(self, length: int, name: str = "seq_length") -> None:
        """Refuse a length that the learned position table, if there is one, cannot hold."""
        if self.encoder == "dual":
            for side in self.sides:
                side.check_length(length, name)
        parts = self.embedding if name == "seq_length" else self.tgt_embedding
        counts_tokens = not self.reads_only_patches and "speech" not in self.embedding
        if "pos" in parts and counts_tokens and length > self.max_seq_length:
            raise InputError(f"{name} {length} is above the model's max_seq_length {self.max_seq_length}")
