"""Expected failures, which the command line reports without a traceback."""


class UserError(Exception):
    """Bad input or settings. The message gives the cause and the remedy; the exit status is 2."""


class DiskFault(UserError):
    """A disk is full, read-only or failing. No input is to blame, so none is skipped for it."""


class TrainingError(Exception):
    """A run that cannot go on. Its last checkpoint is intact; the exit status is 1."""


class BatchTooLarge(UserError, TrainingError):
    """The batch does not fit in GPU memory. It is a `UserError` too, as a setting must change."""


class PeerRankFailed(TrainingError):
    """Another rank has stopped. That rank reports the cause."""
