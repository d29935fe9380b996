"""An adapter's updates for a built-in family, by the name of a leaf or of a tower's tensor."""

import re
from collections.abc import Collection

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.formats.adapter_updates import IS_THIS_THE_BASE, Stack, Update, UpdateReader
from jaxoff.formats.expert_layouts import split_experts
from jaxoff.formats.peft import Adapter
from jaxoff.models.architecture import Architecture
from jaxoff.models.head import HEAD
from jaxoff.models.multimodal import tower_key
from jaxoff.models.names import is_kernel_name, kernel_of, torch_name

_STACK = re.compile(r"(.*)\.(gate_up|down)_proj")


class FamilyUpdates(UpdateReader):
    def __init__(
        self, adapter: Adapter, architecture: Architecture, towers: Collection[str]
    ) -> None:
        super().__init__(adapter)
        self._architecture = architecture
        self._towers = {tower_key(name): name for name in towers}
        self._leaves = {torch_name(name): name for name in architecture.chain.shapes}
        if architecture.head.predicts_tokens:
            self._leaves[torch_name(HEAD)] = HEAD
        for name in architecture.names.embedding_copies:
            self._leaves[name] = architecture.embedding

    def read(self) -> dict[str, Update]:
        updates = super().read()
        self._split_stacks()
        self._check_shared_table()
        return updates

    def _add_whole(self, name: str, tensor: np.ndarray) -> None:
        names = self._architecture.names
        parts = split_experts(self._architecture.chain, {names.from_tensor(name): tensor})
        if len(parts) == 1:  # It is no stack, and may be a tower's, which has no plain name.
            parts = {name: tensor}
        for part_name, part in parts.items():
            self._set_whole(part_name, name.rpartition(".")[0], part)

    def _stack_named(self, parameter: str) -> Stack | None:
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
            return Stack(Update(parameter), layers, inputs, outputs * len(names))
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
            or self._towers.get(tower_key(name))
        )
        if target is None:
            raise JaxoffError(
                f"{self._adapter.name} changes {name}, for which a "
                f"{self._architecture.torch_class.name} of this size has no place. "
                f"{IS_THIS_THE_BASE}"
            )
        return target

    def is_kept_as_kernel(self, target: str) -> bool:
        return is_kernel_name(target) and not self._architecture.names.is_transposed(target)
