"""From the tensors that PEFT saves to what each tensor of the model gains.

Here a weight has a row for each output, as in PyTorch's Linear, and a table has a row for each
token.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import pieces, read_mapped
from jaxoff.formats.adapter_config import MERGE_IN_PEFT
from jaxoff.formats.peft import Adapter, without_wrappers
from jaxoff.models.head import HEAD

IS_THIS_THE_BASE = "Is this the base that it was trained on?"
_WAS_SHARDED = "It was probably saved from a sharded model; save it again."
# A tensor that PEFT has added, after the path of the wrapper that holds it.
_ADDED = re.compile(
    r"(.+?)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector"
    r"|token_adapter\.trainable_tokens_delta)(?:\.weight)?"
)
_TOKENS = "token_adapter.trainable_tokens_delta"
_MAGNITUDE = "lora_magnitude_vector"
_SHIFT = "lora_B.bias"
# The parameters of a module that `target_parameters` may name, in the order that PEFT wraps them.
_PARAMETERS = ("gate_up_proj", "down_proj", "weight")


@dataclass
class Update:
    """A tensor becomes `whole` or stays, takes the `new_rows`, and gains scaling * left @ right.

    With a `magnitude`, as in DoRA, each row is then stretched to that length.

    Attributes:
        module: its name in the adapter.
        left: [rows, rank].
        right: [rank, ...], with a row's shape.
        stretches_columns: the magnitudes are those of the columns, as they are in a table.
    """

    module: str
    whole: np.ndarray | None = None
    new_rows: Mapping[int, np.ndarray] = field(default_factory=dict)
    left: np.ndarray | None = None
    right: np.ndarray | None = None
    scaling: float = 1
    magnitude: np.ndarray | None = None
    stretches_columns: bool = False


@dataclass(frozen=True)
class Stack:
    """The factors for one stack of routed experts, as PEFT has them.

    Attributes:
        layers: for each expert, the kernels that share its part of the stack.
        inputs: the width of an expert's input.
        outputs: that of all its kernels' outputs.
    """

    update: Update
    layers: list[list[str]]
    inputs: int
    outputs: int


class UpdateReader(ABC):
    """A subclass knows a model's tensors."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._updates: dict[str, Update] = {}
        self._stacks: list[Stack] = []

    @abstractmethod
    def _find(self, name: str) -> str:
        """The key of the update for the tensor that has this name in the adapter."""

    @abstractmethod
    def is_kept_as_kernel(self, target: str) -> bool:
        """Whether PyTorch has this weight as [in, out], as it has GPT-2's."""

    def _stack_named(self, parameter: str) -> Stack | None:
        """Returns None unless the parameter is a stack of routed experts that can be merged."""
        return None

    def read(self) -> dict[str, Update]:
        if not self._adapter.tensors:
            raise JaxoffError(f"{self._adapter.name} holds no tensors. {_WAS_SHARDED}")
        for name, tensor in self._adapter.tensors.items():
            _check_values(self._adapter, name, tensor)
        wrappers: dict[str, dict[str, np.ndarray]] = {}
        for name, tensor in self._adapter.parts.items():
            if added := _ADDED.fullmatch(name):
                wrappers.setdefault(added[1], {})[added[2]] = tensor
            # PEFT may store a saved module's untrained original too, which the model never runs.
            elif ".original_module." not in name:
                self._add_whole(without_wrappers(name), tensor)
        for path, tensors in wrappers.items():
            if _TOKENS in tensors:
                self._add_tokens(without_wrappers(path), tensors.pop(_TOKENS))
            if tensors:
                self._add_lora(path, tensors)
        return self._updates

    def _add_whole(self, name: str, tensor: np.ndarray) -> None:
        self._set_whole(name, name.rpartition(".")[0], tensor)

    def _set_whole(self, name: str, module: str, tensor: np.ndarray) -> None:
        target = self._find(name)
        if self.is_kept_as_kernel(target):
            tensor = tensor.T
        self._update_of(target, module).whole = tensor

    def _add_tokens(self, module: str, rows: np.ndarray) -> None:
        indices = self._adapter.token_indices(module)
        if rows.ndim != 2 or len(rows) != len(indices):
            raise JaxoffError(
                f"{self._adapter.name} has new rows of shape {rows.shape} for {module}, where its "
                f"trainable_token_indices call for {len(indices)} rows."
            )
        update = self._update_of(self._find(f"{module}.weight"), module)
        update.new_rows = dict(zip(indices, read_mapped(rows), strict=True))

    def _add_lora(self, path: str, tensors: dict[str, np.ndarray]) -> None:
        adapter = self._adapter
        module = without_wrappers(path)
        parameter = self._wrapped_parameter(path)
        # This is the name that the config's patterns go by.
        key = parameter or module
        rank = adapter.rank(key)
        scaling = adapter.scalings.get(path, adapter.scaling(key))
        if parameter and (stack := self._stack_named(parameter)):
            self._set_factors(stack.update, tensors, rank * len(stack.layers), scaling)
            self._stacks.append(stack)
            return
        target = self._find(f"{module}.weight")
        # PEFT leaves a head out of its targets where it ties the head's factors to the table's.
        is_tied_head = target == HEAD and adapter.config.get("ensure_weight_tying")
        if not (parameter or is_tied_head or adapter.targets(module)):
            raise JaxoffError(
                f"{adapter.name} has weights for {module}, which its config does not target."
            )
        if _SHIFT in tensors:
            bias = self._update_of(self._find(f"{module}.bias"), module)
            bias.left = tensors.pop(_SHIFT).reshape(-1, 1)
            bias.right = np.ones(1, np.float32)
            bias.scaling = scaling
        update = self._update_of(target, module)
        self._set_factors(update, tensors, rank, scaling)
        # A parameter's factors lie as it does.
        if parameter and self.is_kept_as_kernel(target):
            _transpose(update)

    def _set_factors(
        self, update: Update, tensors: Mapping[str, np.ndarray], rank: int, scaling: float
    ) -> None:
        is_table = "lora_embedding_A" in tensors
        expected = ["lora_A.weight", "lora_B.weight"]
        if is_table:
            expected = ["lora_embedding_A", "lora_embedding_B"]
        if self._adapter.config.get("use_dora"):
            expected.append(_MAGNITUDE)
        a, b = map(tensors.get, expected[:2])
        if (
            a is None
            or b is None
            or tensors.keys() != set(expected)
            or a.shape[:1] != (rank,)
            # A convolution's B has further axes of length 1.
            or b.shape[1:] != (rank,) + (1,) * (a.ndim - 2)
        ):
            found = {name: tensor.shape for name, tensor in tensors.items()}
            raise JaxoffError(
                f"{self._adapter.name} has {found} for {update.module}, where its config calls "
                f"for {', '.join(expected)} of rank {rank}."
            )
        update.left = b.reshape(-1, rank)
        update.right = a
        update.scaling = scaling
        if _MAGNITUDE in tensors:
            update.magnitude = tensors[_MAGNITUDE].ravel()
        if is_table:
            _transpose(update)
            update.stretches_columns = True

    def _wrapped_parameter(self, path: str) -> str | None:
        """The parameter that `target_parameters` has put this wrapper on, if any.

        The tensors' names do not say it. A module's wrappers nest, with the first parameter's
        innermost, and each level adds ".base_layer" to the path.
        """
        module = without_wrappers(path)
        targeted = []
        for name in (f"{module}.{parameter}" for parameter in _PARAMETERS):
            exists = name.endswith(".weight") or self._stack_named(name)
            if exists and self._adapter.targets_parameter(name):
                targeted.append(name)
        depth = path.count(".base_layer")
        if depth < len(targeted):
            return targeted[-1 - depth]
        if depth or self._stack_named(f"{module}.down_proj"):
            raise JaxoffError(
                f"{self._adapter.name} has weights for {path}, but of that module's parameters "
                f"jaxoff merges only {', '.join(_PARAMETERS)}, if target_parameters names them. "
                f"{MERGE_IN_PEFT}"
            )
        return None

    def _update_of(self, target: str, module: str) -> Update:
        return self._updates.setdefault(target, Update(module))


def _transpose(update: Update) -> None:
    assert update.left is not None
    assert update.right is not None
    update.left, update.right = update.right.T, update.left.T


def _check_values(adapter: Adapter, name: str, tensor: np.ndarray) -> None:
    if not jnp.issubdtype(tensor.dtype, jnp.floating):
        raise JaxoffError(f"{adapter.name} has {name} as {tensor.dtype}; expected floats.")
    if not tensor.size:
        raise JaxoffError(f"{adapter.name} has no values in {name}. {_WAS_SHARDED}")
    for piece in pieces(tensor):
        # A single number may be a tower's bound on its activations, and so infinite.
        if np.isnan(piece).any() or (tensor.ndim and np.isinf(piece).any()):
            raise JaxoffError(
                f"{adapter.name} has NaN or infinity in {name}, so its training went wrong. Use "
                "an earlier checkpoint, or train it again with a smaller rate."
            )
