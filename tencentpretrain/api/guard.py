"""Give the API's callers the failures that the command line would print."""

import contextlib
from collections.abc import Iterator

from tencentpretrain.errors import InputError, as_failure, one_line


@contextlib.contextmanager
def plain_failures() -> Iterator[None]:
    """Raise a missing file, a full disk and the like as a Failure of one line. It also serves as a decorator."""
    try:
        yield
    except Exception as error:
        if (failure := as_failure(error)) is None:
            raise
        if isinstance(failure, InputError):
            failure.args = (one_line(failure),)
        if failure is error:
            raise
        raise failure from error
