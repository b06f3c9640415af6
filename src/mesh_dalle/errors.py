"""The ways a command stops early, each with its exit status."""


class Failure(Exception):
    """Something went wrong that a message explains better than a traceback."""

    status = 1


class UserError(Failure):
    """The user's mistake. The message names the file or key, and the remedy."""

    status = 2
    for_python = ""  # what the message's flags are called there

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self.for_python}" if self.for_python else super().__str__()


class Damaged(UserError):
    """Bytes that were read without error, and are wrong. A failure to read is never this."""


class BadRecord(Failure):
    """TensorFlow has met a damaged record, in a file that it does not name."""


class Interrupted(Failure):
    """Stopped on request with the work saved, so the same command carries on."""

    status = 75  # EX_TEMPFAIL of sysexits.h


def ending_of(error: BaseException) -> tuple[str, int] | None:
    """The message and the exit status. None for a bug, which deserves its traceback."""
    if isinstance(error, Interrupted):
        return str(error), error.status
    if isinstance(error, Failure):
        return f"error: {Exception.__str__(error)}", error.status
    if isinstance(error, OSError):
        wrong_path = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError)
        return f"error: {error}", UserError.status if isinstance(error, wrong_path) else Failure.status
    return ("Interrupted.", 130) if isinstance(error, KeyboardInterrupt) else None
