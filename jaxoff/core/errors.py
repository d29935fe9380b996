"""What jaxoff raises and warns with."""


class JaxoffError(Exception):
    """A problem that the caller can mend.

    The message gives the value, what was expected and the remedy.
    """


class JaxoffWarning(UserWarning):
    """The work goes on, but the result may be worse than the caller expects."""
