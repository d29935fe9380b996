"""llama.cpp's K-quants: evenly spaced points, in super-blocks."""

from jaxoff.quant.grids.two_level import TwoLevelGrid


class Q2K(TwoLevelGrid):
    kind = "q2_k"
    standard_fields = (2, 16, False, "float16")
    multiple_bits = 4
    ratios = tuple(1 - 0.06 * step for step in range(9))


class Q3K(TwoLevelGrid):
    kind = "q3_k"
    standard_fields = (3, 16, True, "float16")
    multiple_bits = 6
    is_signed = True


class Q4K(TwoLevelGrid):
    kind = "q4_k"
    standard_fields = (4, 32, False, "float16")
    multiple_bits = 6
    ratios = tuple(1.04 - 0.025 * step for step in range(10))


class Q5K(TwoLevelGrid):
    kind = "q5_k"
    standard_fields = (5, 32, False, "float16")
    multiple_bits = 6
    ratios = tuple(1.04 - 0.015 * step for step in range(10))


class Q6K(TwoLevelGrid):
    kind = "q6_k"
    standard_fields = (6, 16, True, "float16")
    multiple_bits = 8
    is_signed = True
    ratios = tuple(1.1 - 0.015 * step for step in range(10))
