"""The exceptions that the command line shows without a traceback."""


class UserError(Exception):
    """An invalid input or environment. The message names the cause and the fix."""


class UninformativeJudgeError(UserError):
    """The judge check stopped training. The steps before it are saved."""


class Interrupted(Exception):
    """The process received the signal number `signal`, and stopped at a point from which it can resume."""

    def __init__(self, signal: int, message: str = "Interrupted.") -> None:
        super().__init__(message)
        self.signal = signal
