"""The kinds of failure, told apart by what should happen next."""


class InputError(Exception):
    """The user's input is wrong. The message names the cause and what to do; commands exit 2."""


class Outage(Exception):
    """A service failed. The work is tried again or dropped, and never scored."""


class Unscored(Outage):
    """The judge gave no verdict that could be read. That is not a wrong answer."""


class UnfitProblem(Exception):
    """This problem can never be sampled, so trying again is pointless."""


class RunError(Exception):
    """The run cannot go on."""
