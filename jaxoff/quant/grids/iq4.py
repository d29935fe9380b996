"""llama.cpp's uneven 4-bit types, whose points lie closer together where most weights are."""

from jaxoff.quant.grids.points import TableGrid
from jaxoff.quant.grids.two_level import TwoLevelGrid


class IQ4NL(TableGrid):
    kind = "iq4_nl"
    standard_fields = (4, 32, True, "float16")
    is_signed = True
    spacing = 16
    table = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    ratios = (1.2, 1.13, 1.06, 1, 0.94, 0.88, 0.8, -1.2, -1.13, -1.06, -1, -0.92)


class IQ4XS(TwoLevelGrid, IQ4NL):
    kind = "iq4_xs"
    multiple_bits = 6
