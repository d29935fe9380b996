"""The arithmetic that each step of a quantization takes, for one block or table."""

import math
from typing import NamedTuple

from jaxoff.data.samples import Workload
from jaxoff.fitting.method import Method
from jaxoff.fitting.problems.family import is_sketched
from jaxoff.fitting.problems.moments import sketch_rank
from jaxoff.fitting.problems.probes import HEAD_PROBING_TOKENS
from jaxoff.fitting.problems.tables import ANNEALING_STEPS
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import kernel_of
from jaxoff.models.stage import Blueprint

# What is done to each weight by itself, as the multiply-adds that take about as long:
_ROUNDING = 600  # reading, rounding, packing and unpacking it
_SEARCH = 2500  # for its group's scale, and rescaling it
_PROJECTION = 400  # in each step of the annealing
_TRAINING = 400  # in each step of Block-AP
_SQUARING = 150  # its gradient, for each batch

_TRIANGLE = 0.625  # the share of a symmetric matrix that is computed
_PROLONGING = 1.15  # of the annealing, where a layer's channels are a little correlated
_TABLE_PROLONGING = 2


class Work(NamedTuple):
    products: float  # the multiply-adds of matmuls
    others: float = 0  # all else, as the multiply-adds that take about as long


def forward(blueprint: Blueprint, length: int) -> int:
    """For one token of a sample of that length."""
    shapes = [blueprint.shapes[kernel_of(layer)] for layer in blueprint.layers]
    width = shapes[0][0]
    total = sum(map(math.prod, shapes)) + blueprint.attentions * 2 * length * width
    if blueprint.experts:
        stacks = sum(math.prod(blueprint.shapes[name]) for name in blueprint.stacked)
        total += int(stacks * blueprint.experts.active_share)
    return total


def weighing(blueprint: Blueprint, samples: int, length: int) -> Work:
    """A walk forward and back takes as long as four forward."""
    per_weight = _ROUNDING + _SQUARING * samples
    return Work(
        4 * samples * length * forward(blueprint, length), per_weight * _weights_of(blueprint)
    )


def table(architecture: Architecture, is_solved: bool) -> Work:
    weights = architecture.width * architecture.vocab_size
    steps = _TABLE_PROLONGING * ANNEALING_STEPS if is_solved else 0
    per_weight = _ROUNDING + _SEARCH + steps * _PROJECTION
    return Work(steps * architecture.width * weights, per_weight * weights)


def fitting(method: Method, blueprint: Blueprint, workload: Workload) -> Work:
    tokens = workload.count * workload.length
    products = _passes(method, blueprint) * tokens * forward(blueprint, workload.length)
    per_weight: float = _ROUNDING
    if (steps := method.annealing_steps) is not None:
        training = round((1 - method.validation) * tokens)
        solve = _thin_solve if method.is_thin else _full_solve
        products += solve(blueprint, training, steps)
        if blueprint.experts:
            products += _experts(method, blueprint, training, steps)
        if method.has_second_stream:
            products += _targets(blueprint, training)
        per_weight += _SEARCH + _PROLONGING * steps * _PROJECTION
    per_weight += method.epochs * workload.count / method.rows * _TRAINING
    return Work(products, per_weight * _weights_of(blueprint))


def _passes(method: Method, blueprint: Blueprint) -> float:
    """Forward passes over all the samples."""
    # The held-out samples pass the block at full precision, and then each candidate.
    held_out = method.validation * (2 + method.solves + method.epochs)
    if method.only_rounds:
        return held_out
    training = 1 + method.has_second_stream + 3 * method.epochs
    if method.solves and method.trains:
        training += 1
    return held_out + (1 - method.validation) * training


def _thin_solve(blueprint: Blueprint, tokens: int, steps: int) -> float:
    """The moments, their inverses and the annealing."""
    total = 0.0
    for sublayer in blueprint.sublayers:
        for layers in sublayer.layers_by_input:
            shapes = [blueprint.shapes[kernel_of(layer)] for layer in layers]
            rows = shapes[0][0]
            weights = sum(map(math.prod, shapes))
            if is_sketched(blueprint, layers, tokens):
                rank = sketch_rank(rows)
                total += (tokens + 3 * rank) * rank * rows
                per_weight = 2 * rank
            else:
                total += _TRIANGLE * (tokens + 2 * rows) * rows**2
                per_weight = rows
            total += _PROLONGING * steps * weights * per_weight
            if sublayer.probed:
                total += min(HEAD_PROBING_TOKENS, tokens) * weights
    return total


def _full_solve(blueprint: Blueprint, tokens: int, steps: int) -> float:
    """The same, with whole moments, and with the outputs weighed wherever that is possible."""
    total = 0.0
    for sublayer in blueprint.sublayers:
        for problems in sublayer.problems:
            is_two_sided = problems.writes or bool(sublayer.probed)
            for layers in problems.layers:
                shapes = [blueprint.shapes[kernel_of(layer)] for layer in layers]
                rows, columns = shapes[0]
                total += _TRIANGLE * (tokens + 2 * rows) * rows**2
                for _, columns in shapes:
                    # Where outputs are weighed, the annealing also runs half as long again.
                    per_weight = 1.5 * (rows + 2 * columns) if is_two_sided else rows
                    total += _PROLONGING * steps * rows * columns * per_weight
    return total


def _experts(method: Method, blueprint: Blueprint, tokens: int, steps: int) -> float:
    """The routed experts' moments, their inverses and the annealing."""
    assert blueprint.experts is not None
    count, width, _ = blueprint.shapes[kernel_of(blueprint.experts.layers[0])]
    inner = blueprint.experts.mlp_width
    moments = _TRIANGLE * (width**2 + inner**2) + inner * width
    solving = 2 * _TRIANGLE * (width**3 + inner**3) + inner**2 * width
    if method.has_second_stream:
        moments += width**2
        solving += 2 * inner * width**2
    solving += _PROLONGING * steps * width * inner * (2 * width + inner)
    # The targets and the inner channels are not stored, and are made for the writer's moments.
    passing = 5 * width * inner
    return tokens * blueprint.experts.routing.per_token * (moments + passing) + count * solving


def _targets(blueprint: Blueprint, tokens: int) -> float:
    """The products of the layers' inputs with what the second stream asks of them."""
    total = 0
    for posed in (posed for sublayer in blueprint.sublayers for posed in sublayer.problems):
        for layers in posed.layers:
            rows, columns = blueprint.shapes[kernel_of(layers[0])]
            total += tokens * rows * (columns if posed.writes else rows)
    return total


def _weights_of(blueprint: Blueprint) -> int:
    return sum(math.prod(blueprint.shapes[name]) for name in blueprint.kernels)
