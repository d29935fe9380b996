"""llama.cpp's Q4_1 and Q5_1: a float16 offset for each group, where the integer grid has a whole
zero point.
"""

from jaxoff.quant.grids.points import PointGrid


class Q41(PointGrid):
    kind = "q4_1"
    standard_fields = (4, 32, False, "float16")
    ratios = tuple(1.04 - 0.025 * step for step in range(10))


class Q51(PointGrid):
    kind = "q5_1"
    standard_fields = (5, 32, False, "float16")
    ratios = tuple(1.04 - 0.015 * step for step in range(10))
