"""llama.cpp's types of 1.5 to 3.5 bits, each on a codebook."""

from jaxoff.quant.codebooks import Codebook
from jaxoff.quant.grids.codebook import ShiftedCodebookGrid, SignedCodebookGrid

_TERNARY = Codebook("IQ1_S", 8, (-1, 0, 1), middles=(-0.875, -0.25, 0.25, 0.875))
_THREE_LEVELS = (1, 3.125, 5.375)
_FOUR_MIDDLES = (0.75, 1.75, 3.125, 5.125)
_SIXTEEN_MIDDLES = tuple(step + 0.5 for step in range(16))


class IQ1S(ShiftedCodebookGrid):
    kind = "iq1_s"
    standard_fields = (1, 32, True, "float16")
    book = _TERNARY
    index_bits = 11
    sign_rows = 32
    multiple_bits = 3
    typical_point = 0.72
    ratios = (1,)


class IQ1M(IQ1S):
    kind = "iq1_m"
    standard_fields = (1, 16, True, "float16")
    sign_rows = 8


class IQ2XXS(SignedCodebookGrid):
    kind = "iq2_xxs"
    standard_fields = (2, 32, True, "float16")
    book = Codebook("IQ2_XXS", 8, _THREE_LEVELS, _FOUR_MIDDLES)
    index_bits = 8
    sign_bits = 7
    multiple_bits = 4
    typical_point = 2.7


class IQ2XS(SignedCodebookGrid):
    kind = "iq2_xs"
    standard_fields = (2, 16, True, "float16")
    book = Codebook("IQ2_XS", 8, _THREE_LEVELS, _FOUR_MIDDLES)
    index_bits = 9
    sign_bits = 7
    multiple_bits = 4
    typical_point = 2.8


class IQ2S(SignedCodebookGrid):
    kind = "iq2_s"
    standard_fields = (2, 16, True, "float16")
    book = Codebook("IQ2_S", 8, _THREE_LEVELS, _FOUR_MIDDLES)
    index_bits = 10
    sign_bits = 8
    multiple_bits = 4
    typical_point = 2.85


class IQ3XXS(SignedCodebookGrid):
    kind = "iq3_xxs"
    standard_fields = (3, 32, True, "float16")
    book = Codebook("IQ3_XXS", 4, (1, 3, 5, 7, 9, 11, 13, 15.5), _SIXTEEN_MIDDLES)
    index_bits = 8
    sign_bits = 7
    multiple_bits = 4
    typical_point = 6.2


class IQ3S(SignedCodebookGrid):
    kind = "iq3_s"
    standard_fields = (3, 32, True, "float16")
    book = Codebook("IQ3_S", 4, (1, 3, 5, 7, 9, 11, 13, 15), _SIXTEEN_MIDDLES)
    index_bits = 9
    sign_bits = 8
    multiple_bits = 4
    typical_point = 6.4
