"""A family's table can be trusted only if some test compares it with transformers."""

from tencentpretrain.checkpoint.huggingface.families import str2family
from tests.checkpoint.huggingface import test_huggingface, test_huggingface_media, test_small_encoders
from tests.huggingface_models import MODELS, transformers

# These read images or speech, so each has a test of its own instead of a row in MODELS.
MEDIA_CASES = {
    "vit": test_huggingface_media.test_vit,
    "dinov2": test_small_encoders.test_dinov2_runs_at_its_processors_size_and_exports_so,
    "clip": test_huggingface_media.test_clip,
    "speech_to_text": test_huggingface_media.test_speech2text,
}


def cases_of(test):
    (mark,) = test.pytestmark
    assert mark.name == "parametrize"
    return mark.args[1]


def test_every_family_has_a_case_against_transformers():
    architectures = [
        MODELS[name][0] for name in cases_of(test_huggingface.test_import_and_export_agree_with_transformers)
    ]
    text_types = {getattr(transformers, name).config_class.model_type for name in architectures}
    media_types = {model_type for model_type, test in MEDIA_CASES.items() if "theirs" in cases_of(test)}
    assert set(str2family) == text_types | media_types, "a new family needs a row in MODELS or in MEDIA_CASES"
