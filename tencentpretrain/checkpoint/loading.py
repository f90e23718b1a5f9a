"""Put a checkpoint's weights into a model, strictly: only heads may come and go."""

import logging
from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor, nn

from tencentpretrain.checkpoint.keys import DENSE, HEAD_PREFIXES, as_two_towers, list_names, stored_name, stored_tensors
from tencentpretrain.checkpoint.resolution import resized_positions
from tencentpretrain.checkpoint.weights import Checkpoint
from tencentpretrain.errors import InputError
from tencentpretrain.layers.lora import is_adapter_key
from tencentpretrain.model import Model
from tencentpretrain.runtime.shards import assign, full_shape, whole

logger = logging.getLogger(__name__)

_DECODER_PREFIXES = ("decoder.", "tgt_embedding.")
_LM_OUTPUT = "target.lm.output_layer.weight"


@torch.no_grad()
def load_weights(
    model: Model,
    checkpoint: Checkpoint,
    allow_new_heads: bool = False,
    allow_partial: bool = False,
    fresh_heads: Collection[str] = (),
) -> None:
    """Copy a checkpoint's weights into the model, or refuse one that does not fit.

    Heads in `fresh_heads` start anew even if the file has them. On the meta device, this only checks.
    """
    _keep_stored_output_apart(model, checkpoint)
    own, stored = stored_tensors(model), {**checkpoint.tensors, **resized_positions(model.config, checkpoint)}
    if "patch" in model.config.embedding:  # BEiT's patches are the same, bar the mask vector.
        stored = {name.replace(".masked_patch.", ".patch."): stored[name] for name in stored if "mask_emb" not in name}
    # The original's ViT converter writes a bias that its model lacks.
    if (name := "embedding.patch.projection.bias") in stored and name not in own and not checkpoint.about:
        logger.warning("%s: %s is left out, as in the original; --has_patch_bias uses it", checkpoint.path, name)
        del stored[name]
    if model.config.encoder == "dual":
        stored = as_two_towers(stored, checkpoint.path)
        second_norms = "embedding.dual.stream_"
        if not any(name.startswith(second_norms) for name in stored):
            own = {name: tensor for name, tensor in own.items() if not name.startswith(second_norms)}
    new_heads = []
    for head, target in model.targets.items():
        names = {stored_name(model, f"target.{head}.{name}") for name in target.state_dict()}
        if head not in fresh_heads and any(name.startswith(f"{DENSE}.") and name in stored for name in names):
            names = {name for name in names if not name.startswith(f"{DENSE}.")}  # They outlast a new projection.
        is_of_a_task = target.belongs_to_a_task
        fits = all(name in stored and stored[name].shape == full_shape(own[name]) for name in names)
        is_absent = names.isdisjoint(stored)
        if names and (head in fresh_heads or is_absent or (is_of_a_task and allow_new_heads and not fits)):
            if not allow_new_heads:
                missing = list_names(sorted(names))
                raise InputError(f"{checkpoint.path}: has no {head} head ({missing}), which this command needs")
            if model.config.use_lora and not is_of_a_task:
                raise InputError(f"{checkpoint.path}: has no {head} head, and use_lora would leave a new one untrained")
            new_heads.append(head)
            if not is_absent or (checkpoint.about.get("labels") and (is_of_a_task or head == "cls")):
                _warn_of_replaced_head(checkpoint, head)
            own = {name: tensor for name, tensor in own.items() if name not in names}
    # Adapters start anew on a base model.
    own = {name: tensor for name, tensor in own.items() if name in stored or not is_adapter_key(name)}
    spare = HEAD_PREFIXES + _DECODER_PREFIXES if model.decoder is None else HEAD_PREFIXES
    left_over = [name for name in stored if name not in own and name.startswith(spare)]
    _copy(own, {name: tensor for name, tensor in stored.items() if name not in left_over}, checkpoint, allow_partial)
    if new_heads:
        logger.info("%s: new head, trained from scratch: %s", checkpoint.path, ", ".join(new_heads))
    if left_over:
        parts = (".".join(name.split(".")[: 2 if name.startswith("target.") else 1]) for name in left_over)
        logger.info("%s: old head, left over: %s", checkpoint.path, ", ".join(dict.fromkeys(parts)))


@torch.no_grad()
def reload_weights(model: Model, checkpoint: Checkpoint) -> None:
    """Load what this very run saved, be it the whole model or its adapters."""
    own = {name: tensor for name, tensor in stored_tensors(model).items() if name in checkpoint.tensors}
    _copy(own, dict(checkpoint.tensors), checkpoint, allow_partial=False)


def _warn_of_replaced_head(checkpoint: Checkpoint, head: str) -> None:
    labels = checkpoint.about.get("labels")
    logger.warning(
        "%s: its trained head%s does not fit this run's labels or kind of head, and is replaced by a random %s head",
        checkpoint.path,
        f" (for {list_names(map(str, labels))})" if labels else "",
        head,
    )


def _copy(own: dict[str, Tensor], stored: dict[str, Tensor], checkpoint: Checkpoint, allow_partial: bool) -> None:
    path = checkpoint.path
    aliases = defaultdict(list)  # A shared tensor needs only one of its names in the file.
    for name, tensor in own.items():
        aliases[tensor].append(name)
        if name in stored and stored[name].shape != (shape := full_shape(tensor)):
            hint = "" if checkpoint.about else "; check --config_path and the vocabulary"
            raise InputError(f"{path}: {name} is {[*stored[name].shape]}, but the model's is {[*shape]}{hint}")
    missing = [names[0] for names in aliases.values() if not stored.keys() & names]
    if len(missing) == len(aliases):
        raise InputError(f"{path}: has none of this model's weights; its names begin {list_names(stored)}")
    extra = [name for name in stored if name not in own]
    for names, fault in ((missing, "lacks weights of the model"), (extra, "has weights that the model lacks")):
        if names and not allow_partial:
            raise InputError(f"{path}: {fault}: {list_names(names)}; check the config, or pass --allow_partial_load")
        if names:
            logger.warning("%s: %s: %s", path, fault, list_names(names))
    overruled: list[str] = []
    for tensor, names in aliases.items():
        if present := [name for name in names if name in stored]:
            # As in the original, the last name wins.
            losers = (name for name in present[:-1] if "relative_pos_emb" not in name)
            overruled += [name for name in losers if not _are_same(stored[name], stored[present[-1]])]
            if stored[present[-1]].is_meta:  # A saved run's, whose values the engine reads.
                with whole(tensor):
                    tensor.zero_()
            else:
                assign(tensor, stored[present[-1]])
    if overruled:
        logger.warning("%s: %s differs from a later weight, which is tied to it and wins", path, list_names(overruled))


def _are_same(one: Tensor, other: Tensor) -> bool:
    return one is other or (not one.is_meta and torch.equal(one, other))


def _keep_stored_output_apart(model: Model, checkpoint: Checkpoint) -> None:
    """With a decoder, the original fails to tie the output layer or ties it to the other table. Honour the file."""
    if not (model.config.tie_weights and model.decoder and "lm" in model.targets):
        return
    tied_to = "embedding" if model.config.share_embedding else "tgt_embedding"
    output, table = checkpoint.tensors.get(_LM_OUTPUT), checkpoint.tensors.get(f"{tied_to}.word.embedding.weight")
    if output is not None and table is not None and not _are_same(output, table):
        logger.info("%s: its output layer differs from its word table, so the two stay untied", checkpoint.path)
        tied = model.get_parameter(_LM_OUTPUT)
        own = nn.Embedding(*full_shape(tied)).requires_grad_(tied.requires_grad)  # As a module, ZeRO 3 shards it.
        model.get_submodule("target.lm.output_layer").weight = own.weight
