"""llama.cpp's K-quants: evenly spaced points, in super-blocks."""

from jaxoff.quant.grids.two_level import TwoLevelGrid


class Q2K(TwoLevelGrid):
    kind, standard_fields, multiple_bits = "q2_k", (2, 16, False, "float16"), 4
    ratios = tuple(1 - 0.06 * step for step in range(9))


class Q3K(TwoLevelGrid):
    kind, standard_fields, multiple_bits, is_signed = "q3_k", (3, 16, True, "float16"), 6, True


class Q4K(TwoLevelGrid):
    kind, standard_fields, multiple_bits = "q4_k", (4, 32, False, "float16"), 6
    ratios = tuple(1.04 - 0.025 * step for step in range(10))


class Q5K(TwoLevelGrid):
    kind, standard_fields, multiple_bits = "q5_k", (5, 32, False, "float16"), 6
    ratios = tuple(1.04 - 0.015 * step for step in range(10))


class Q6K(TwoLevelGrid):
    kind, standard_fields, multiple_bits, is_signed = "q6_k", (6, 16, True, "float16"), 8, True
    ratios = tuple(1.1 - 0.015 * step for step in range(10))
