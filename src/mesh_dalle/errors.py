"""The ways a command stops early, each with its exit status."""


class Failure(Exception):
    """Something went wrong that a message explains better than a traceback."""

    status = 1


class UserError(Failure):
    """The user's mistake. The message names the file or key, and the remedy."""

    status = 2


class Interrupted(Failure):
    """Stopped on request with the work saved, so the same command carries on."""

    status = 75  # EX_TEMPFAIL of sysexits.h
