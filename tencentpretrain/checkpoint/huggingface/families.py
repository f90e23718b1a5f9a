"""Every family, by its model_type. Where several could express a model, the first is its export."""

from tencentpretrain.checkpoint.huggingface.decoders import BLOOM, GPT2, LLAMA, QWEN2
from tencentpretrain.checkpoint.huggingface.encoders import ALBERT, BERT, MODERNBERT, ROBERTA, XLM_ROBERTA
from tencentpretrain.checkpoint.huggingface.family import Family
from tencentpretrain.checkpoint.huggingface.media import CLIP, SPEECH_TO_TEXT, VIT
from tencentpretrain.checkpoint.huggingface.seq2seq import BART, PEGASUS, T5
from tencentpretrain.registry import Registry

_FAMILIES: tuple[Family, ...] = (
    BERT,
    ROBERTA,
    XLM_ROBERTA,
    ALBERT,
    MODERNBERT,
    GPT2,
    LLAMA,
    QWEN2,
    BLOOM,
    T5,
    BART,
    PEGASUS,
)
_FAMILIES += (VIT, CLIP, SPEECH_TO_TEXT)
str2family = Registry("model_type", {family.model_type: family for family in _FAMILIES})
