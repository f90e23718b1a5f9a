"""Every family, by its model_type. Where several could express a model, the first is its export."""

from tencentpretrain.checkpoint.huggingface.families import bart, bert, gemma, gpt2, llama, modernbert, t5, vit
from tencentpretrain.checkpoint.huggingface.families.bert_variants import DISTILBERT, ELECTRA, MPNET
from tencentpretrain.checkpoint.huggingface.families.deberta import DEBERTA
from tencentpretrain.checkpoint.huggingface.families.dinov2 import DINOV2
from tencentpretrain.registry import Registry

_ENCODERS = (bert.BERT, bert.ROBERTA, bert.XLM_ROBERTA, bert.ALBERT, modernbert.MODERNBERT)
_DECODERS = (gpt2.GPT2, llama.LLAMA, llama.QWEN2, llama.QWEN3, llama.MISTRAL, llama.OLMO2, gemma.GEMMA3, gpt2.BLOOM)
_SEQ2SEQ = (t5.T5, bart.BART, bart.PEGASUS)
_MEDIA = (vit.VIT, DINOV2, vit.CLIP, bart.SPEECH_TO_TEXT)
_FAMILIES = (*_ENCODERS, *_DECODERS, *_SEQ2SEQ, DISTILBERT, ELECTRA, MPNET, DEBERTA, *_MEDIA)
str2family = Registry("model_type", {one.model_type: one for one in _FAMILIES})
