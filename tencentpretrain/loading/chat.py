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
    if path is None and has_template(tokenizer):
        return tokenizer
    if path not in (None, "chatml"):
        return with_template(tokenizer, TextFile(str(path)).text())
    changed = with_template(tokenizer, CHATML)
    added = [marker for marker in (START, END) if marker not in tokenizer.ids]
    if not added and _never_learned_the_markers(source, tokenizer):
        added = [START, END]
    logger.info("Conversations are written in ChatML%s", f", with the new tokens {' '.join(added)}" if added else "")
    if source.checkpoint and added:
        # The end marker starts as the end token, so that the model can stop even if its table is frozen.
        end_token = tokenizer.find_special("sep")
        origins = {START: -1, END: -1 if end_token is None else end_token}
        new_tokens = [[changed.ids[marker], origins[marker]] for marker in added]
        tensors = with_new_tokens(source.tensors, new_tokens)
        source.checkpoint = dataclasses.replace(source.checkpoint, tensors=tensors)
        source.new_tokens += new_tokens
    return changed


def _never_learned_the_markers(source: ModelSource, tokenizer: Tokenizer) -> bool:
    """Some base models reserve them. Tokens that never occur all drift to one row, which tuning could hardly split."""
    rows = source.tensors.get(f"{LM_OUTPUT}.weight")
    if rows is None:
        return False
    start, end = (rows[tokenizer.ids[marker]].float() for marker in (START, END))
    return bool(F.cosine_similarity(start, end, dim=0) > 0.99)


def stopping_about(inherited: CheckpointAbout, tokenizer: Tokenizer) -> CheckpointAbout:
    """Return what an imported model said of its tokens, with the tokenizer's stop tokens, so that exports stop too."""
    about, stops = CheckpointAbout(), tokenizer.spec.stop_ids
    if stops and "token_ids" in inherited:
        about["token_ids"] = inherited["token_ids"] | {"eos_token_id": stops if len(stops) > 1 else stops[0]}
    if stops and "generation" in inherited:
        about["generation"] = inherited["generation"] | {"eos_token_id": stops if len(stops) > 1 else stops[0]}
    return about
