"""How a model's tensors are named and laid out in PyTorch and in its checkpoints."""

import re
from dataclasses import dataclass

from jaxoff.core.model_classes import BARE
from jaxoff.models.head import HEAD
from jaxoff.models.multimodal import IN_LANGUAGE_MODEL
from jaxoff.models.names import Renames, is_kernel_name, kernel_of, rename
from jaxoff.models.torch_class import TorchClass


@dataclass(frozen=True)
class TensorNames:
    """A tensor's plain name is the one that `names.torch_name` gives for its leaf.

    Attributes:
        torch_class: the class that holds the tensors.
        base_prefix: checkpoints of the headless model leave it out.
        unused_tensors: a pattern of the tensors in checkpoints that PyTorch ignores too.
        embedding_copies: other names under which checkpoints repeat the token table.
        carried_prefixes: those of the tensors that exports of a plain language model only pass on.
        read_names: the renames from other names of tensors to the plain ones.
        written_names: the renames from the names in the class to a checkpoint's.
        stores_transposed: PyTorch keeps the blocks' kernels as [out, in].
    """

    torch_class: TorchClass
    base_prefix: str
    unused_tensors: str
    embedding_copies: tuple[str, ...]
    carried_prefixes: tuple[str, ...]
    read_names: Renames
    written_names: Renames
    stores_transposed: bool

    def from_tensor(self, name: str) -> str:
        """The plain name, from any name that the tensor has in checkpoints or in memory."""
        return rename(name, (*IN_LANGUAGE_MODEL, *self.read_names))

    def in_class(self, plain_name: str) -> str:
        """A bare model is itself what the other classes hold under `base_prefix`."""
        if multimodal := self.torch_class.multimodal:
            return re.sub(r"^model\.", f"model.{multimodal.text_module}.", plain_name)
        if self.torch_class.kind is BARE:
            return plain_name.removeprefix(self.base_prefix)
        return plain_name

    def in_checkpoint(self, plain_name: str) -> str:
        """The name under which the family is published with this tensor."""
        name = rename(self.in_class(plain_name), self.written_names)
        if multimodal := self.torch_class.multimodal:
            return rename(name, multimodal.written_names)
        return name

    def is_carried(self, name: str) -> bool:
        """Whether a tensor is another tower's or an extra prediction layer's, which exports only
        pass on.
        """
        if multimodal := self.torch_class.multimodal:
            return multimodal.text_module not in name.split(".") and not name.startswith("lm_head.")
        return name.startswith(self.carried_prefixes)

    def is_transposed(self, leaf: str) -> bool:
        """Whether PyTorch holds the transpose of this leaf."""
        classifier = self.torch_class.classifier
        if leaf == HEAD or (classifier and leaf == kernel_of(classifier)):
            return True
        return self.stores_transposed and is_kernel_name(leaf)
