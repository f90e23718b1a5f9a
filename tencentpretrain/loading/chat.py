"""Make a starting model ready for conversations: its template, the markers' rows, and where it stops."""

import dataclasses
import logging

import torch.nn.functional as F

from tencentpretrain.chat.chatml import CHATML, END, START, with_template
from tencentpretrain.chat.template import has_template
from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.checkpoint.keys import LM_OUTPUT
from tencentpretrain.checkpoint.new_tokens import with_new_tokens
from tencentpretrain.files.text import TextFile
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.tokenizers import Tokenizer

logger = logging.getLogger(__name__)


def choose_template(source: ModelSource, tokenizer: Tokenizer, path: str | None) -> Tokenizer:
    """Return the tokenizer with the template at `path`, or else its own, or else ChatML."""
    if source.is_resumed:
        source.settings.mark_needless(["chat_template_path"], "the saved run has its template")
        return tokenizer
    changed = tokenizer
    if path not in (None, "chatml"):
        changed = with_template(tokenizer, TextFile(str(path)).text())
    elif path or not has_template(tokenizer):
        changed = with_template(tokenizer, CHATML)
        logger.info("Conversations are written in ChatML")
    if END in str(changed.spec.huggingface_config["chat_template"]) and {START, END} <= changed.ids.keys():
        _start_markers(source, tokenizer, changed)
    return changed


def _start_markers(source: ModelSource, old: Tokenizer, new: Tokenizer) -> None:
    """The end marker starts as the end token, so that the model can stop even if its table is frozen."""
    added = [marker for marker in (START, END) if marker not in old.ids]
    if not added and _never_learned_the_markers(source, old):
        added = [START, END]
    if source.checkpoint and added:
        logger.info("The model starts with the new tokens %s", " ".join(added))
        ends = [one for one in (old.find_special("sep"), *old.spec.stop_ids) if one is not None and one != new.ids[END]]
        origins = {START: -1, END: ends[0] if ends else -1}
        new_tokens = [[new.ids[marker], origins[marker]] for marker in added]
        source.checkpoint = dataclasses.replace(source.checkpoint, tensors=with_new_tokens(source.tensors, new_tokens))
        source.new_tokens += new_tokens


def _never_learned_the_markers(source: ModelSource, tokenizer: Tokenizer) -> bool:
    """Some base models reserve them. Tokens that never occur all drift to one row, which tuning could hardly split.

    The rows may still be alike in a chat model, but that one stops at the end marker.
    """
    rows = source.tensors.get(f"{LM_OUTPUT}.weight")
    if rows is None or tokenizer.ids[END] in (tokenizer.find_special("sep"), *tokenizer.spec.stop_ids):
        return False
    start, end = (rows[tokenizer.ids[marker]].float() for marker in (START, END))
    return bool(F.cosine_similarity(start, end, dim=0) > 0.99)


def stopping_about(inherited: CheckpointAbout, tokenizer: Tokenizer) -> CheckpointAbout:
    """Return what an imported model said of its tokens, with the tokenizer's stop tokens, so that exports stop too."""
    about, stops = CheckpointAbout(), tokenizer.spec.stop_ids
    if not stops:
        return about
    end = {"eos_token_id": stops if len(stops) > 1 else stops[0]}
    if "token_ids" in inherited:
        about["token_ids"] = inherited["token_ids"] | end
    if "generation" in inherited:
        about["generation"] = inherited["generation"] | end
    return about
