"""The choices of `choose_layers`, as `jobs/prepare.py` asks for them."""

from jaxoff.planning.widths import choices_for

type_choices = choices_for
