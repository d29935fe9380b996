"""Sources of layers that jaxoff knows nothing of get every grid, and all the rest of a job."""

import time
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxoff
from jaxoff.core.compute import Compute
from jaxoff.fitting.fit import fit
from jaxoff.fitting.problems.base import LayerProblem, ProblemSource
from jaxoff.fitting.problems.moments import Moments, add_moments
from jaxoff.fitting.problems.staged import StageSource
from jaxoff.fitting.solve import solve
from jaxoff.models.parts.sublayer import Terms
from jaxoff.planning.placing import place_phases
from jaxoff.planning.resolve import resolve
from jaxoff.quant.grids import GRIDS
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.qarray import round_to_nearest
from jaxoff.runtime.machine import Machine
from tests.tiny import config, relative_error

WIDTH = 64
GRID = IntGrid(3, 32, symmetric=False)


def sums_of(inputs, exact_inputs):
    """The moments of [tokens, in], for a layer that only reads."""
    zeros = jnp.zeros((1, WIDTH, WIDTH))
    terms = Terms(inputs[None], (exact_inputs - inputs)[None], jnp.ones((1, len(inputs))))
    return add_moments(Moments(zeros, zeros), terms, Compute())


def correlated_inputs(count, seed):
    mixing = np.random.default_rng(0).normal(size=(8, WIDTH))
    generator = np.random.default_rng(seed)
    noise = 0.1 * generator.normal(size=(count, WIDTH))
    return jnp.asarray(generator.normal(size=(count, 8)) @ mixing + noise, jnp.float32)


def random_weights(*shape):
    return jnp.asarray(np.random.default_rng(3).normal(size=shape) / 8, jnp.float32)


class Perceptron(ProblemSource):
    """Two layers in NumPy's manner, with no stage and no walk."""

    def __init__(self, inputs):
        self.inputs = inputs
        self.weights = dict(zip(("first", "second"), random_weights(2, WIDTH, WIDTH), strict=True))
        self.solved = {}

    def problems(self):
        inputs = exact = self.inputs
        for name, weight in self.weights.items():
            yield LayerProblem({name: weight}, sums_of(inputs, exact), jnp.float32(0.3))
            inputs = jnp.tanh(inputs @ self.solved[name].dequantize())
            exact = jnp.tanh(exact @ weight)

    def accept(self, name, kernel):
        self.solved[name] = kernel


@pytest.mark.parametrize("grid", [GRID, GRIDS["nf4"].standard("float32")], ids=str)
def test_a_source_without_stages_is_solved_on_any_grid(grid):
    source = Perceptron(correlated_inputs(1024, seed=1))
    solve(source, dict.fromkeys(source.weights, grid), steps=9)

    def run(kernels):
        x = correlated_inputs(256, seed=2)
        for kernel in kernels:
            x = jnp.tanh(x @ jnp.asarray(kernel))
        return x

    exact = run(source.weights.values())
    plain = run(round_to_nearest(weight, grid) for weight in source.weights.values())
    solved = run(source.solved.values())
    assert relative_error(solved, exact) < 0.6 * relative_error(plain, exact)


class Once(ProblemSource):
    def __init__(self, problem):
        self.problem = problem
        self.solved = {}

    def problems(self):
        yield self.problem

    def accept(self, name, kernel):
        self.solved[name] = kernel


def test_each_expert_of_a_bank_gets_what_it_would_get_alone():
    weights = random_weights(2, WIDTH, WIDTH)
    inputs = [correlated_inputs(256, seed) for seed in (1, 2)]
    scarcity = jnp.array([0.3, 1.0])
    sums = jax.tree.map(lambda *each: jnp.stack(each), *(sums_of(x, 1.1 * x) for x in inputs))
    bank = Once(LayerProblem({"up": weights}, sums, scarcity))
    solve(bank, {"up": GRID}, steps=9)
    for number, x in enumerate(inputs):
        alone = Once(LayerProblem({"up": weights[number]}, sums_of(x, 1.1 * x), scarcity[number]))
        solve(alone, {"up": GRID}, steps=9)
        same = alone.solved["up"].codes == bank.solved["up"].codes[number]
        assert same.mean() > 0.95


def test_the_solve_frees_the_sums_that_a_source_still_refers_to():
    """They are the largest matrices of a wide layer, and the plan does not count them twice."""
    x = correlated_inputs(256, seed=1)
    source = Once(LayerProblem({"up": random_weights(WIDTH, WIDTH)}, sums_of(x, x), jnp.float32(1)))
    solve(source, {"up": GRID}, steps=9)
    assert source.problem.sums.gram.is_deleted()
    assert source.problem.sums.cross.is_deleted()


class Attention(StageSource):
    """Poses q, k and v of a Llama's block by its own formula, and leaves the other layers be."""

    def problems(self):
        gain = self.weights["input_layernorm.scale"]

        def normed(flows):
            hidden = jnp.concatenate([flow["hidden"][flow["mask"]] for flow in flows])
            return gain * hidden / jnp.sqrt((hidden**2).mean(axis=-1, keepdims=True))

        names = [f"self_attn.{name}_proj.kernel" for name in "qkv"]
        weights = {name: jnp.asarray(np.asarray(self.weights[name])) for name in names}
        sums = sums_of(normed(self.quantized), normed(self.reference))
        yield LayerProblem(weights, sums, self.scarcity)


def test_a_source_for_a_models_stages_gets_the_whole_job(llama, tmp_path):
    machine = Machine.of(llama)
    spec = replace(resolve(machine, llama, config(method="solve")), source=Attention)
    fitted = fit(llama, spec, place_phases(machine, llama, spec), time.perf_counter())
    plain = jaxoff.quantize(llama, config(method="rtn"))
    assert fitted.report.held_out_kl < plain.report.held_out_kl

    loaded = jaxoff.load(jaxoff.export(fitted, tmp_path))
    ours, rounded = (each["model"]["layers"]["0"] for each in (loaded, plain))
    for part, layer, is_posed in (("self_attn", "q_proj", True), ("mlp", "up_proj", False)):
        differs = ours[part][layer]["kernel"].codes != rounded[part][layer]["kernel"].codes
        assert differs.any() == is_posed
