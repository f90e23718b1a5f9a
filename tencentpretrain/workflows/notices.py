"""What a user should know of a run's result: before the training, and after it."""

import contextlib
import importlib.util
import logging

from tencentpretrain.checkpoint.huggingface.fitting import export_fault
from tencentpretrain.checkpoint.shares import share_files
from tencentpretrain.checkpoint.state import STATE_FILE
from tencentpretrain.config import ModelConfig
from tencentpretrain.runtime import distributed
from tencentpretrain.training.run_files import RunFiles

logger = logging.getLogger(__name__)


def note_export_fault(config: ModelConfig) -> None:
    """Say if the model will not export. Whoever starts from a Hugging Face model expects that it will."""
    if not distributed.is_leader() or "vq" in config.target or not importlib.util.find_spec("transformers"):
        return
    if fault := export_fault(config):
        level = logging.WARNING if config.huggingface_type else logging.INFO
        logger.log(level, "This model cannot be exported to Hugging Face or ONNX: %s", fault)


def settle_state(files: RunFiles, removes: bool) -> None:
    """Delete a finished run's state, or say how large it is."""

    def settle() -> None:
        own = [files.folder / STATE_FILE, *share_files(files.folder), files.folder / "lock"]
        megabytes = sum(path.stat().st_size for path in own if path.exists()) / 1e6
        if removes:
            for path in own:
                path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # It may be a link, or hold files of the user's.
                files.folder.rmdir()
            logger.info("Removed %s, of %.0f MB", files.folder, megabytes)
        else:
            use = "is needed only to train on, and for the report's settings and confusion matrix"
            logger.info("%s takes %.0f MB, and %s; --remove_state deletes it", files.folder, megabytes, use)

    distributed.on_leader(settle)
