"""The one model card of a ladder: its sizes side by side, and which to take."""

from collections.abc import Sequence
from pathlib import Path

from jaxoff.core import disk
from jaxoff.core.ladder import Ladder, Size
from jaxoff.core.plots import draw_sizes
from jaxoff.core.sizes import format_bytes
from jaxoff.formats.base import Format
from jaxoff.formats.card import as_markdown, card_opening, markdown_table
from jaxoff.formats.lone_file import names_beside
from jaxoff.formats.record import CARD, RECORD
from jaxoff.models.assets import published_name
from jaxoff.models.params import Params

PLOT = "sizes.png"
# In GiB, as cards and computers are sold.
_USUAL_MEMORIES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 192, 256, 384, 512, 1024)


def write_ladder_card(
    folder: Path,
    params: Params,
    chosen: Format,
    ladder: Ladder,
    importance: Sequence[str],
    caveats: Sequence[str],
    vision_stem: str,
) -> None:
    """`params` is any of the sizes, and `importance` names the files of that matrix."""
    paragraphs = card_opening(params, chosen, published_name(ladder.folder) or "model")
    heads = "file", "size", "bits per weight", "held-out KL", "memory"
    paragraphs.append(markdown_table(heads, map(_row_of, ladder.sizes)))
    measured = {
        size.tag: (size.nbytes, kl) for size in ladder.sizes if (kl := size.report.held_out_kl)
    }
    if measured:
        with disk.create(folder / PLOT) as file:
            draw_sizes(measured, file)
        paragraphs += [
            "The KL is from the source model, in nats per token, on calibration tokens that no "
            "layer was fitted to. Lower is better.",
            f"![Each file's held-out KL against its size]({PLOT})",
        ]
    example = ladder.sizes[len(ladder.sizes) // 2]
    for usual, own in names_beside(example.stem, chosen).items():
        caveats = [caveat.replace(f" {usual}`", f" {own}`") for caveat in caveats]
    paragraphs += [
        "## Which file",
        markdown_table(("if you have", "take"), _advice(ladder.sizes)),
        f"The memory is an estimate: the file, a cache for {ladder.context:,} tokens, and a tenth "
        "more for the runtime.",
        f"```\n{chosen.loading_line(params, example.path, vision_stem)}\n```",
        *chosen.ladder_remarks(example, importance),
        *caveats,
        f"`{RECORD}` has the settings, the library versions and each block's figures.",
    ]
    disk.create_with(folder / CARD, ("\n\n".join(paragraphs) + "\n").encode())


def _row_of(size: Size) -> list[str]:
    kl = size.report.held_out_kl
    parts = f", in {len(size.files)} parts" if len(size.files) > 1 else ""
    return [
        f"[{as_markdown(size.tag)}]({size.path}){parts}",
        format_bytes(size.nbytes),
        f"{size.report.bits_per_weight:.2f}",
        "not measured" if kl is None else f"{kl:.3g}",
        format_bytes(size.memory_bytes),
    ]


def _advice(sizes: Sequence[Size]) -> list[tuple[str, str]]:
    """The best size that fits each usual amount of memory, where that is another than before."""
    memories = [gibibytes * 2**30 for gibibytes in _USUAL_MEMORIES]
    memories += [size.memory_bytes for size in sizes if size.memory_bytes > memories[-1]]
    least_for: dict[str, int] = {}
    for memory in memories:
        if fitting := [size for size in sizes if size.memory_bytes <= memory]:
            best = min(fitting, key=lambda size: (size.report.held_out_kl or 0, -size.nbytes))
            least_for.setdefault(best.tag, memory)
    return [(f"{memory / 2**30:.0f} GiB", as_markdown(tag)) for tag, memory in least_for.items()]
