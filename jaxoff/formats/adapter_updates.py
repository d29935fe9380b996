"""From the tensors that PEFT saves to what each tensor of the model gains.

Here a weight has a row for each output, as in PyTorch's Linear, and a table has a row for each
token.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import pieces, read_mapped
from jaxoff.formats.adapter_config import MERGE_IN_PEFT
from jaxoff.formats.expert_layouts import split_experts
from jaxoff.formats.peft import Adapter, without_wrappers
from jaxoff.models.architecture import Architecture
from jaxoff.models.head import HEAD
from jaxoff.models.names import is_kernel_name, kernel_of, torch_name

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
_STACK = re.compile(r"(.*)\.(gate_up|down)_proj")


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
class _Stack:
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


def read_updates(
    adapter: Adapter, architecture: Architecture, towers: Collection[str]
) -> dict[str, Update]:
    """The updates by the name of a leaf, or of one of the other `towers`' tensors."""
    if not adapter.tensors:
        raise JaxoffError(f"{adapter.name} holds no tensors. {_WAS_SHARDED}")
    for name, tensor in adapter.tensors.items():
        _check_values(adapter, name, tensor)
    return _Reader(adapter, architecture, towers).read()


class _Reader:
    def __init__(
        self, adapter: Adapter, architecture: Architecture, towers: Collection[str]
    ) -> None:
        self._adapter = adapter
        self._architecture = architecture
        self._towers = {_tower_key(name): name for name in towers}
        self._leaves = {torch_name(name): name for name in architecture.chain.shapes}
        if architecture.head.predicts_tokens:
            self._leaves[torch_name(HEAD)] = HEAD
        for name in architecture.names.embedding_copies:
            self._leaves[name] = architecture.embedding
        self._updates: dict[str, Update] = {}
        self._stacks: list[_Stack] = []

    def read(self) -> dict[str, Update]:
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
        self._split_stacks()
        self._check_shared_table()
        return self._updates

    def _add_whole(self, name: str, tensor: np.ndarray) -> None:
        names = self._architecture.names
        parts = split_experts(self._architecture.chain, {names.from_tensor(name): tensor})
        if len(parts) == 1:  # It is no stack, and may be a tower's, which has no plain name.
            parts = {name: tensor}
        for part_name, part in parts.items():
            target = self._find(part_name)
            if self._is_kept_as_kernel(target):
                part = part.T
            self._update_of(target, name.rpartition(".")[0]).whole = part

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
        if parameter and self._is_kept_as_kernel(target):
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

    def _stack_named(self, parameter: str) -> _Stack | None:
        """Returns None unless the parameter is a stack of routed experts."""
        chain = self._architecture.chain
        match = _STACK.fullmatch(self._architecture.names.from_tensor(parameter))
        if chain.experts is None or match is None:
            return None
        names = chain.experts.readers
        if match[2] == "down":
            names = (chain.experts.writer,)
        for module in (match[1], self._architecture.names.base_prefix + match[1]):
            if kernel_of(f"{module}.0.{names[0]}") not in chain.shapes:
                continue
            layers = [
                [kernel_of(f"{module}.{expert}.{name}") for name in names]
                for expert in range(chain.experts.count)
            ]
            inputs, outputs = chain.shapes[layers[0][0]]
            return _Stack(Update(parameter), layers, inputs, outputs * len(names))
        return None

    def _split_stacks(self) -> None:
        """A stack's A has the experts' ranks one after another, and its B has them interleaved."""
        are_transposed = self._are_stacks_transposed()
        for stack in self._stacks:
            a = stack.update.right
            b = stack.update.left
            assert a is not None
            assert b is not None
            count = len(stack.layers)
            for expert, layers in enumerate(stack.layers):
                left = b[:, expert::count]
                right = np.split(a, count)[expert]
                if are_transposed:
                    left, right = right.T, left.T
                for layer, rows in zip(layers, np.array_split(left, len(layers)), strict=True):
                    update = self._update_of(layer, stack.update.module)
                    update.left = rows
                    update.right = right
                    update.scaling = stack.update.scaling

    def _are_stacks_transposed(self) -> bool:
        """Whether the stacks' A is on the side of the outputs, as earlier versions of PEFT have it.

        Any stack that is not square shows that. Otherwise only the version does.
        """
        for stack in self._stacks:
            if stack.inputs != stack.outputs:
                assert stack.update.right is not None
                return bool(stack.update.right.shape[-1] == stack.outputs)
        experts = self._architecture.chain.experts
        version = self._adapter.peft_version
        if experts is not None and version < (0, 19):
            return not experts.stacks_kernels
        return version == (0, 19, 0)

    def _check_shared_table(self) -> None:
        """An encoder and a decoder each hold the table, and PEFT adapts them one by one."""
        update = self._updates.get(self._architecture.embedding)
        if update is None or not self._architecture.names.embedding_copies:
            return
        is_trained = update.left is not None or update.new_rows
        if is_trained or self._adapter.saves_own_copy(update.module):
            raise JaxoffError(
                f"{self._adapter.name} adapts {update.module}, and a model with separate tables "
                "is not supported."
            )

    def _find(self, name: str) -> str:
        """The leaf or the tower's tensor that has this name in PyTorch."""
        names = self._architecture.names
        plain = names.from_tensor(name)
        target = (
            self._leaves.get(plain)
            or self._leaves.get(names.base_prefix + plain)
            or self._towers.get(_tower_key(name))
        )
        if target is None:
            raise JaxoffError(
                f"{self._adapter.name} changes {name}, for which a "
                f"{self._architecture.torch_class.name} of this size has no place. "
                f"{IS_THIS_THE_BASE}"
            )
        return target

    def _is_kept_as_kernel(self, target: str) -> bool:
        """Whether PyTorch has this weight as [in, out], as it has GPT-2's."""
        return is_kernel_name(target) and not self._architecture.names.is_transposed(target)

    def _update_of(self, target: str, module: str) -> Update:
        return self._updates.setdefault(target, Update(module))


def _transpose(update: Update) -> None:
    assert update.left is not None
    assert update.right is not None
    update.left, update.right = update.right.T, update.left.T


def _tower_key(name: str) -> str:
    """Without the parts in which checkpoints and the versions of transformers differ."""
    return name.removeprefix("model.").replace(".vision_model.", ".")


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
