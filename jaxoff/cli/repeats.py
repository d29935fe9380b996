"""A command that refuses a second value for a flag. Typer would silently keep the last."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperOption

from jaxoff.core.errors import JaxoffError


class CommandWithoutRepeats(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(given).items():
            if count > 1 and isinstance(flag, TyperOption) and _holds_one_value(flag):
                name = "/".join((*flag.opts, *flag.secondary_opts))
                raise JaxoffError(f"{name} is given {count} times, and takes one value. Keep one.")
        return super().parse_args(ctx, args)


def _holds_one_value(flag: TyperOption) -> bool:
    """A switch that has no opposite means the same however often it is given."""
    if flag.is_flag:
        return bool(flag.secondary_opts)
    return not flag.multiple
