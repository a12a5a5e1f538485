"""The errors that end a command with a message instead of a traceback."""

import errno


class QuantledgerError(Exception):
    """Its text is the whole message that the user sees."""

    exit_status: int


class Refused(QuantledgerError):
    """A check said no: something is stale, mismatched or tampered with."""

    exit_status = 1


class BadInput(QuantledgerError):
    """A file or an argument cannot be used. The message names it and the cause."""

    exit_status = 2


class StageFailed(QuantledgerError):
    """The work itself failed, or the watchdog stopped it."""

    exit_status = 3


def from_os_error(error: OSError) -> QuantledgerError:
    """A path that cannot be used is bad input. A disk that gives out is a failure."""
    exhausted = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ENOMEM)
    cause = error.strerror or str(error)
    message = f"{error.filename}: {cause}." if error.filename else f"{cause}."
    return StageFailed(message) if exhausted else BadInput(message)
