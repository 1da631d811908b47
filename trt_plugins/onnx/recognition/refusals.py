"""Why a region stays as it is, and when the search stops."""

import time

OWN_SIZE = "it holds a size of its own, so our node would be right only at some sizes"
#: What the rules raise on a node that is not valid, or on a chain that is too long to follow.
UNREADABLE = (LookupError, ValueError, TypeError, ArithmeticError, RecursionError)


class Keep(Exception):
    """The region stays, and the report gives this reason."""


class Disproved(Keep):
    """The region has our op's form, but not its values. Other sources would not change that."""


class WrongSources(Keep):
    """The region is not our op of these two tensors. It may still be that of earlier ones."""


class Unrelated(WrongSources):
    """The region is no near miss, or our node would gain nothing. The report says nothing."""


class OutOfTime(Exception):
    """The search has used up its budget."""


class Budget:
    """Counts this thread's processor time, so a busy machine finds what an idle one does."""

    def __init__(self, seconds: float) -> None:
        self._end = time.thread_time() + seconds

    def check(self) -> None:
        if time.thread_time() > self._end:
            raise OutOfTime
