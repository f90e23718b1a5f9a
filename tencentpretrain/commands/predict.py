"""Commands that read a text with a pre-trained model."""

from tencentpretrain.commands.table import command
from tencentpretrain.config import data, groups, tools
from tencentpretrain.config.settings import Settings


@command(tools.LinesConfig, *groups.RUN_MODEL, data.EmptyRowsConfig, tools.FeaturesConfig)
def extract_features(settings: Settings) -> None:
    """Turn each line into a vector."""
    from tencentpretrain.tools import features

    features.extract_features(settings)


@command(tools.LinesConfig, *groups.RUN_MODEL, tools.ClozeConfig)
def cloze_test(settings: Settings) -> None:
    """Fill in a masked token of each line."""
    from tencentpretrain.tools import features

    features.cloze_test(settings)
