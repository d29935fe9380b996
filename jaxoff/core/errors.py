"""What jaxoff raises and warns with. Their messages quote other people's files."""

from jaxoff.core.printable import printable


class JaxoffError(Exception):
    """A problem that the caller can mend.

    The message gives the value, what was expected and the remedy.
    """

    exit_code = 2  # of the command

    def __str__(self) -> str:
        return printable(super().__str__())


class JaxoffWarning(UserWarning):
    """The work goes on, but the result may be worse than the caller expects."""

    def __str__(self) -> str:
        return printable(super().__str__())
