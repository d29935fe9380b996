"""What a `Config` and its rules ask for each layer, before any grid is made of that."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

from jaxoff.core.config import SKIP, Config
from jaxoff.core.errors import JaxoffError
from jaxoff.models.architecture import Architecture
from jaxoff.models.chain import StageChain
from jaxoff.models.names import is_kernel_name, kernel_of, layer_of
from jaxoff.quant.grids import GRIDS
from jaxoff.quant.grids.integer import IntGrid

Action = Mapping[str, Any]  # A rule's values for some of the first four fields of `Wish`.
# It stands in where widths are yet to be chosen, so that every layer gets groups.
_STAND_IN_BITS = 4


@dataclass(frozen=True)
class Wish:
    """A layer's grid, as `Config` spells it.

    Attributes:
        bits: None leaves a named grid its own width.
        is_ruled: a rule speaks of the layer. For a table, so does `embedding_bits`.
        is_pinned: that rule gives its width or its grid, which a size then leaves alone.
    """

    grid: str
    bits: int | None = None
    group_size: int | Literal["auto", "channel"] = "auto"
    symmetric: bool = True
    is_ruled: bool = False
    is_pinned: bool = False

    @property
    def is_integer(self) -> bool:
        return self.grid == IntGrid.kind

    def under(self, action: Action) -> "Wish":
        """The wish of a layer that has this one by default, and that a rule matches.

        A width alone means the integer grid. A rule that changes the grid takes nothing over from
        the other one.
        """
        grid = self.grid
        if "grid" in action:
            grid = action["grid"]
        elif "bits" in action:
            grid = IntGrid.kind
        if grid == self.grid:
            start = self
        elif grid == IntGrid.kind:
            start = Wish(grid, bits=8)
        else:
            start = Wish(grid)
        is_pinned = "bits" in action or "grid" in action
        return replace(start, **action, is_ruled=True, is_pinned=is_pinned)


def family_wishes(architecture: Architecture, cfg: Config) -> dict[str, Wish]:
    """By layer, the blocks' and then the tables'. Those that stay dense are absent."""
    block_rules = []
    table_actions: dict[str, Action] = {}
    for name, action in cfg.rules:
        if name in architecture.chain.all_tables:
            _check_table_rule(name, action)
            table_actions.setdefault(name, action)
        elif name in architecture.chain.shapes and layer_of(name) not in architecture.chain.layers:
            raise JaxoffError(
                f"A rule names {name}. Runtimes take only linear layers and token tables quantized."
            )
        else:
            block_rules.append((name, action))
    wishes = apply_rules(architecture.chain.layers, replace(cfg, rules=block_rules))
    _check_experts_are_alike(architecture.chain, wishes)
    for table in architecture.chain.all_tables:
        action = table_actions.get(table)
        has_width = cfg.embedding_bits and table in architecture.chain.tables
        if action != SKIP and (has_width or action):
            wishes[layer_of(table)] = _table_wish(cfg, action)
    return wishes


def with_usual_tables(
    wishes: Mapping[str, Wish], chain: StageChain, cfg: Config, widths: Sequence[int]
) -> dict[str, Wish]:
    """The tables of which nothing is said take the layers' width, or the next of `widths`.

    `max_size` chooses theirs too. `average_bits` counts only the blocks, and so cannot.
    """
    least = cfg.average_bits or _default_wish(cfg).bits or GRIDS[cfg.grid].standard().bits
    bits = min(width for width in widths if width >= least)
    usual = replace(_table_wish(cfg, None), bits=bits, is_ruled=False, is_pinned=False)
    tables = dict.fromkeys(open_tables(chain.tables, cfg), usual)
    # No harm is measured for a further table, so no size can choose for it.
    pinned = replace(usual, is_pinned=True)
    tables |= dict.fromkeys(open_tables(chain.further_tables, cfg), pinned)
    return {**wishes, **{table: wishes.get(table, own) for table, own in tables.items()}}


def open_tables(tables: Sequence[str], cfg: Config) -> list[str]:
    """Those that no rule keeps dense, by their names among the layers."""
    first_actions = dict(reversed(cfg.rules))
    return [layer_of(table) for table in tables if first_actions.get(table) != SKIP]


def apply_rules(
    layers: Collection[str], cfg: Config, others: Collection[str] = ()
) -> dict[str, Wish]:
    """By layer, without those that a rule skips.

    `others` are leaves that a rule names in full, and that no glob matches.
    """
    default = _default_wish(cfg)
    wishes = dict.fromkeys((*layers, *others), default)
    unclaimed = dict.fromkeys(wishes)
    for pattern, action in cfg.rules:
        matched = [
            layer
            for layer in unclaimed
            if pattern in (layer, kernel_of(layer))
            or (layer not in others and fnmatchcase(layer, pattern))
        ]
        if not matched:
            names = list(layers or others)
            raise JaxoffError(
                f"The rule {pattern!r} matches no layer, or only layers of earlier rules. "
                f"Layers have names like {names[0]} and {names[-1]}."
            )
        for layer in matched:
            del unclaimed[layer]
            if action == SKIP:
                del wishes[layer]
            else:
                wishes[layer] = default.under(action)
    if not wishes:
        raise JaxoffError("The rules skip every layer, which leaves nothing to quantize.")
    return wishes


def _default_wish(cfg: Config) -> Wish:
    if cfg.grid != IntGrid.kind:
        bits = cfg.given_bits
    elif cfg.allocates or cfg.recipe:
        bits = _STAND_IN_BITS
    else:
        bits = cfg.chosen_bits
    return Wish(cfg.grid, bits, cfg.group_size, cfg.symmetric)


def _table_wish(cfg: Config, action: Action | None) -> Wish:
    """A rule that names a token table does for that one what `embedding_bits` does for all."""
    wish = Wish(IntGrid.kind, cfg.embedding_bits or 8, is_ruled=True, is_pinned=True)
    if cfg.grid == IntGrid.kind:
        wish = replace(wish, group_size=cfg.group_size)
    if action is None:
        return wish
    return wish.under(action)


def _check_table_rule(name: str, action: Action | str) -> None:
    if action != SKIP and ("symmetric" in action or set(action) == {"group_size"}):
        raise JaxoffError(
            f"The rule for {name} is {action!r}. A token table takes 'skip', or bits or a grid "
            "with perhaps a group_size."
        )


def _check_experts_are_alike(chain: StageChain, wishes: Mapping[str, Wish]) -> None:
    for stage in chain.blocks:
        for stack, leaves in stage.stacks.items():
            if not is_kernel_name(stack):
                continue
            first, *others = map(layer_of, leaves)
            for other in others:
                if wishes.get(other) != wishes.get(first):
                    raise JaxoffError(
                        f"The rules treat {other} otherwise than {first}. A block's experts run "
                        "together, so a rule must match all of them, as '*.experts.*' does."
                    )
