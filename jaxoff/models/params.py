"""A model's weights as a pytree that knows what model it is."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxoff.core.display import html_table, leaf_rows
from jaxoff.core.errors import JaxoffError
from jaxoff.core.report import Report
from jaxoff.core.sizes import bytes_of, format_bytes
from jaxoff.models.architecture import Architecture
from jaxoff.models.assets import Assets
from jaxoff.models.chain import StageChain
from jaxoff.models.families import architecture_for
from jaxoff.models.families.gpt2 import is_flax_gpt2, with_flipped_kernels
from jaxoff.models.head import HEAD
from jaxoff.models.names import (
    Leaves,
    flatten,
    is_embedding_name,
    is_kernel_name,
    layer_of,
    matrix_of,
    nest,
)
from jaxoff.models.text_model import TextSide
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import QArray, abstract_qarray, is_published, is_quantized

Tree = TypeVar("Tree")
FLOATS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class _Identity:
    """The static part of the pytree.

    `jit` hands back the static part of the first equal tree that it saw. So a model with another
    name, tokenizer or licence must not compare equal, while a model and its reloaded export should.
    """

    model: Architecture | StageChain
    assets_digest: str
    assets: Assets = field(compare=False)


@jax.tree_util.register_pytree_with_keys_class
class Params(Mapping[str, Any]):
    """A nested mapping with Hugging Face's module names and Flax's leaves: `kernel` ([in, out]),
    `bias`, `scale` and `embedding`. Each leaf is a NumPy array, a JAX array or a `QArray`.

    Args:
        tree: the weights, as nested dicts or an `nnx.State`. FlaxGPT2's are recognized by their
            shapes.
        model: the Hugging Face config, as an object or a dict, or an `Architecture`.
        tokenizer: a transformers tokenizer.
    """

    # Inside `quantize`, the stages of a user's own model stand here as a chain alone.
    _model: Architecture | StageChain
    assets: Assets
    report: Report | None  # of the run that made these very weights, so a transformed tree has none
    # They let go of the journals that they came from.
    after_export: tuple[Callable[[], object], ...] = ()
    _tree: dict[str, Any]

    def __init__(self, tree: Any, model: Any, tokenizer: Any = None) -> None:
        check_not_torch(tree)
        leaves = flatten(tree)
        if not isinstance(model, Architecture):
            model = architecture_for(config_of(model), own_head=HEAD in leaves)
        if is_flax_gpt2(leaves):
            leaves = with_flipped_kernels(leaves)
        self._tree = nest(leaves)
        self._model = model
        self.report = None
        self.assets = Assets() if tokenizer is None else Assets().with_tokenizer(tokenizer)
        checked_leaves(self)

    @property
    def architecture(self) -> Architecture:
        if not isinstance(self._model, Architecture):
            raise TypeError("A user's own stages are a chain alone, and have no Architecture.")
        return self._model

    @property
    def chain(self) -> StageChain:
        """The model's stages. For jaxoff's own use."""
        if isinstance(self._model, Architecture):
            return self._model.chain
        return self._model

    @property
    def text_side(self) -> TextSide:
        """For jaxoff's own use."""
        architecture = self.architecture
        given = {key: value for key, value in self.config.items() if value is not None}
        return TextSide(
            class_name=architecture.torch_class.name,
            task=architecture.chain.task,
            vocab_size=architecture.vocab_size,
            width=architecture.width,
            positions=architecture.positions,
            predicts_tokens=architecture.head.predicts_tokens,
            writes_text=architecture.writes_text,
            settings=architecture.text_config | given,
        )

    @property
    def config(self) -> dict[str, Any]:
        """The model's `config.json`."""
        return self.architecture.config

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or None."""
        return self.assets.tokenizer

    @property
    def nbytes(self) -> int:
        return sum(map(bytes_of, flatten(self).values()))

    def with_leaves(self, leaves: Leaves, report: Report | None = None) -> "Params":
        """The same model, with these leaves in place of its own. For jaxoff's own use."""
        return assemble(nest(checked_leaves(self) | leaves), self._model, self.assets, report)

    def with_adapters(self, adapters: Mapping[str, tuple[Any, Any]]) -> "Params":
        """The same weights, whose layers add A @ B in the walks.

        For jaxoff's own use: no export holds them.
        """
        adapted = replace(self.architecture, chain=self.chain.with_adapters(adapters))
        return assemble(self._tree, adapted, self.assets)

    def __getitem__(self, key: str) -> Any:
        return self._tree[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tree)

    def __len__(self) -> int:
        return len(self._tree)

    def __repr__(self) -> str:
        if (facts := self._facts()) is None:
            return f"Params({self._tree!r})"
        grids = Counter(str(leaf.grid) for leaf in flatten(self).values() if is_quantized(leaf))
        layers = [f"{count} layers at {grid}" for grid, count in grids.items()]
        return f"Params({'; '.join([*facts, *layers])})"

    def _repr_html_(self) -> str | None:
        facts = self._facts()
        return facts and html_table(leaf_rows(flatten(self)), "; ".join(facts))

    def _facts(self) -> tuple[str, str] | None:
        """None for a tree of shapes, masks or the like."""
        leaves = flatten(self).values()
        if not all(hasattr(leaf, "dtype") for leaf in leaves):
            return None
        weights = f"{sum(leaf.size for leaf in leaves):,} weights in {format_bytes(self.nbytes)}"
        return f"{self.chain.name}, {len(self.chain.blocks)} blocks", weights

    def tree_flatten_with_keys(
        self,
    ) -> tuple[list[tuple[Any, Any]], tuple[tuple[str, ...], _Identity]]:
        keys = tuple(sorted(self._tree))
        identity = _Identity(self._model, self.assets.digest, self.assets)
        return [(jax.tree_util.DictKey(key), self._tree[key]) for key in keys], (keys, identity)

    @classmethod
    def tree_unflatten(
        cls, static: tuple[tuple[str, ...], _Identity], children: Iterable[Any]
    ) -> "Params":
        keys, identity = static
        return assemble(dict(zip(keys, children, strict=True)), identity.model, identity.assets)


def config_of(model: Any) -> Mapping[str, Any]:
    config = model.to_dict() if hasattr(model, "to_dict") else getattr(model, "config", model)
    if not isinstance(config, Mapping):
        raise JaxoffError(f"model is {model!r}; expected a Hugging Face config or an Architecture.")
    return config


def has_architecture(params: Params) -> bool:
    """False for a user's own stages, which have no config, no head and no names in PyTorch."""
    return isinstance(params._model, Architecture)


def assemble(
    tree: dict[str, Any],
    model: Architecture | StageChain,
    assets: Assets,
    report: Report | None = None,
) -> Params:
    """`Params` from its parts, unchecked."""
    params = object.__new__(Params)
    params._tree = tree
    params._model = model
    params.assets = assets
    params.report = report
    return params


def checked_leaves(params: Params) -> Leaves:
    """The leaves in order of use, once it is certain that they are just those that the architecture
    needs.
    """
    if not isinstance(params, Params):
        check_not_torch(params)
        raise JaxoffError(
            f"params is a {type(params).__name__}; expected Params. Get them from "
            "jaxoff.load(source), or wrap a tree with jaxoff.Params(tree, model_config)."
        )
    chain = params.chain
    leaves = flatten(params)
    check_names(leaves, chain.shapes, f"The {chain.name} model")
    for name, shape in chain.shapes.items():
        leaf = leaves[name]
        if tuple(getattr(leaf, "shape", ())) != shape:
            raise JaxoffError(
                f"{name} has shape {getattr(leaf, 'shape', ())}, but the config asks for {shape}."
            )
        if is_quantized(leaf):
            if layer_of(name) not in chain.layers and name not in chain.all_tables:
                raise JaxoffError(
                    f"{name} is quantized; only linear layers and the token embedding can be."
                )
            if leaf.input_axes != ((0,) if is_kernel_name(name) else (1,)):
                raise JaxoffError(
                    f"{name} is quantized along its outputs. Quantize with Config(model=...)."
                )
            leaf.check(name)
        elif jnp.dtype(leaf.dtype).name not in FLOATS:
            raise JaxoffError(
                f"{name} has dtype {leaf.dtype}; expected one of {', '.join(FLOATS)}."
            )
    for names in (names for stage in chain.blocks for names in stage.stacks.values()):
        kinds = [getattr(leaves[name], "grid", None) for name in names]
        if other := next(
            (name for name, kind in zip(names, kinds, strict=True) if kind != kinds[0]), None
        ):
            raise JaxoffError(
                f"{other} is stored otherwise than {names[0]}. A block's experts run together, "
                "and must be alike."
            )
    return {name: leaves[name] for name in chain.shapes}


def check_not_torch(tree: Any) -> None:
    kinds = {kind for leaf in jax.tree.leaves(tree) for kind in type(leaf).__mro__}
    if any(kind.__module__.partition(".")[0] == "torch" for kind in kinds):
        raise JaxoffError(
            f"params is a {type(tree).__name__} of PyTorch. Convert the model with "
            "jaxoff_torch.from_torch(model, tokenizer), or open its folder with "
            "jaxoff.load(folder)."
        )


def check_distinct_names(tree: Any) -> None:
    if len(flatten(tree)) != len(jax.tree.leaves(tree, is_leaf=is_quantized)):
        raise JaxoffError(
            "Two leaves of the params have the same dotted name. Rename the keys that hold a dot."
        )


def check_names(found: Iterable[str], expected: Iterable[str], holder: str) -> None:
    found = set(found)
    expected = set(expected)
    problems = [
        f"{label} {', '.join(sorted(names)[:4])}"
        + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        for label, names in (("lacks", expected - found), ("has the unexpected", found - expected))
        if names
    ]
    if problems:
        raise JaxoffError(
            f"{holder} {', and '.join(problems)}. Its tensors do not match its config."
        )


def grids_of(params: Params) -> dict[str, Grid]:
    """Of the quantized layers, by name, in order of use. An embedding goes by its leaf's name."""
    leaves = checked_leaves(params)
    return {
        layer_of(name): leaf.grid
        for name, leaf in leaves.items()
        if is_quantized(leaf) and not is_published(leaf)
    }


def abstract_leaf(name: str, shape: tuple[int, ...], grid: Grid) -> QArray:
    """An embedding's groups run along each token's row."""
    return (
        abstract_qarray(shape[::-1], grid).T
        if is_embedding_name(name)
        else abstract_qarray(shape, grid)
    )


def with_dense_shapes(params: Params) -> Params:
    """For sizing: the layers that are published in FP8 or the like as they are once decoded."""
    leaves = checked_leaves(params)
    dtype = jnp.dtype(model_dtype(params.architecture, leaves))
    decoded = {
        name: jax.ShapeDtypeStruct(leaf.shape, dtype)
        for name, leaf in leaves.items()
        if is_published(leaf)
    }
    return params.with_leaves(decoded) if decoded else params


def model_dtype(architecture: Architecture, leaves: Mapping[str, Any]) -> str:
    """The embedding's, or if that is quantized, the last norm's."""
    names = (architecture.embedding, *architecture.chain.stages[-1].own.values())
    return next(leaves[name].dtype.name for name in names if not is_quantized(leaves[name]))


def abstract_leaves(params: Params, grids: Mapping[str, Grid]) -> Leaves:
    """The leaves, with the shapes and dtypes that the layers will have once they
    are quantized so.
    """
    leaves = checked_leaves(params)
    names = {matrix_of(layer): grid for layer, grid in grids.items()}
    return leaves | {
        name: abstract_leaf(name, leaves[name].shape, grid) for name, grid in names.items()
    }


def dequantize(params: Tree, dtype: Any = jnp.float32) -> Tree:
    """The same tree, with each `QArray` as an array of `dtype`. Only float32 holds it exactly."""
    return jax.tree.map(
        lambda x: x.dequantize().astype(dtype) if is_quantized(x) else x,
        params,
        is_leaf=is_quantized,
    )
