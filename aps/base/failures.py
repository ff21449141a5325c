"""Telling a caller about queued calls that have failed. Only one can be raised."""

import logging
from collections.abc import Callable, Sequence

log = logging.getLogger("aps")


def raise_or_log(
    failures: Sequence[tuple[Exception, str]], raises: Callable[[Exception], bool]
) -> None:
    """Each has its subject. Those with one reason, such as a lost server, share a line."""
    raised = next((error for error, _ in failures if raises(error)), None)
    # It speaks for its own subject, unless it has several and so can name none.
    speaks = len({subject for error, subject in failures if error is raised}) == 1
    subjects: dict[str, dict[str, None]] = {}  # by reason
    for error, subject in failures:
        if not (error is raised and speaks):
            subjects.setdefault(str(error), {})[subject] = None
    for reason, named in subjects.items():
        log.warning("queued work is unfinished for %s: %s", ", ".join(named), reason)
    if raised:
        raise raised
