"""Gate the libraries of which we use private parts."""

import logging

from packaging.version import Version

from tencentpretrain.errors import InputError

logger = logging.getLogger(__name__)


def check_release(purpose: str, library: str, installed: str, oldest: str, newest: str) -> None:
    """Refuse a release before `oldest`, and warn of one after `newest`. Patches and builds of either count as it."""
    release = Version(installed).release[:2]
    if release < Version(oldest).release:
        raise InputError(f"{purpose} needs {library} {oldest} or later, not {installed}")
    if release > Version(newest).release:
        logger.warning("%s uses private parts of %s, tested up to %s; this is %s", purpose, library, newest, installed)
