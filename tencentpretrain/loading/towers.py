"""Give a model the two towers that retrieval and pair tasks need."""

from typing import Any

from tencentpretrain.config.settings import Source
from tencentpretrain.loading.source import ModelSource

_SENTENCE_TEMPERATURE = 0.05  # What sentence-transformers trains with.
_MEGATRON_SHARING = "biencoder_shared_query_context_model"


def choose_towers(source: ModelSource, share: bool = False) -> dict[str, Any]:
    """Return what `settle_model_config` must decide to give two towers. Settings that describe one describe both.

    With `share`, a model of one tower stays one unless the user says otherwise.
    """
    settings = source.settings
    if sentence := untuned_sentence(source):
        cosine = {"retriever_temperature": _SENTENCE_TEMPERATURE} if sentence["normalize"] else {}
        settings.add(Source.DERIVED, sentence | cosine, source.stored[0])
    model, is_shared = source.described, _is_shared(source, share or bool(sentence))
    decided: dict[str, Any] = {"tie_weights": is_shared, _MEGATRON_SHARING: is_shared}
    asks_for_scaling = model.retriever_score_scaling and settings.is_typed("retriever_score_scaling")
    if asks_for_scaling and not settings.is_typed("retriever_temperature"):
        decided["retriever_temperature"] = None
    if model.encoder != "dual":
        tower = {"embedding": list(model.embedding), "encoder": model.encoder}
        decided.update(embedding=("dual",), encoder="dual", stream_0=tower, stream_1=tower)
        decided.update(remove_dual_layernorm=True, decoder=None)
    return decided


def untuned_sentence(source: ModelSource) -> dict[str, Any]:
    """Return what a sentence model says of its vectors, or nothing once it has two towers, whose config says it."""
    return {} if source.stored_config.get("encoder") == "dual" else source.about.get("sentence", {})


def _is_shared(source: ModelSource, otherwise: bool) -> bool:
    settings, stored = source.settings, source.stored_config
    outranks_tying = settings.source_of(_MEGATRON_SHARING) >= settings.source_of("tie_weights")
    if settings.is_given(_MEGATRON_SHARING) and outranks_tying:
        return settings[_MEGATRON_SHARING]
    # In the config of a model with one tower, tie_weights is about the output layer.
    if settings.is_typed("tie_weights") or (settings["encoder"] == "dual" and settings.is_given("tie_weights")):
        return settings["tie_weights"]
    return stored["tie_weights"] if stored.get("encoder") == "dual" else otherwise
