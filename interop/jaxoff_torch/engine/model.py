"""A PyTorch model whose matrices stay in their checkpoint."""

import inspect
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers

from jaxoff.core.errors import JaxoffError
from jaxoff.core.report import Report
from jaxoff.models.assets import Assets
from jaxoff.models.params import FLOATS
from jaxoff.models.positions import Positions
from jaxoff.models.tasks import CausalLM, Seq2SeqLM
from jaxoff.models.text_model import TextSide
from jaxoff.quant.qarray import QArray
from jaxoff_torch.engine.checkpoint import Checkpoint
from jaxoff_torch.engine.classes import without_code
from jaxoff_torch.engine.failures import explaining, quietly
from jaxoff_torch.engine.weights import Weights

_POSITIONS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "seq_length")
_ANY_LENGTH = 2**20


@dataclass(eq=False)
class TorchModel:
    """
    Attributes:
        module: in float32. Its parameters of two or more axes are `Streamed`.
        config: its `config.json`, without a `quantization_config`.
        has_weights: otherwise only the shapes of the checkpoint's tensors are known.
        packed: by stored tensor, the kernels that were read packed.
    """

    module: Any
    checkpoint: Checkpoint
    weights: Weights
    config: dict[str, Any]
    assets: Assets
    has_weights: bool = True
    packed: Mapping[str, QArray] = field(default_factory=dict)
    report: Report | None = None

    @property
    def class_name(self) -> str:
        return type(self.module).__name__

    @property
    def is_of_transformers(self) -> bool:
        return isinstance(self.module, transformers.PreTrainedModel)

    @property
    def generates(self) -> bool:
        return self.is_of_transformers and self.module.can_generate()

    @property
    def gives_logits(self) -> bool:
        """Otherwise its outputs are features."""
        has_classes = re.search(r"Classification|MaskedLM|CTC", self.class_name)
        return self.generates or (self.is_of_transformers and has_classes is not None)

    @property
    def reads_tokens(self) -> bool:
        """Whether text alone is an input for it."""
        return self.is_of_transformers and self.module.main_input_name == "input_ids"

    @cached_property
    def arguments(self) -> Mapping[str, Any]:
        return inspect.signature(self.module.forward).parameters

    @cached_property
    def dtype(self) -> str:
        """The one that most of its weights are stored in."""
        counts = Counter[str]()
        for tensor in self.checkpoint.tensors.values():
            counts[np.dtype(tensor.dtype).name] += int(np.prod(tensor.shape))
        return max(FLOATS, key=counts.__getitem__)

    @cached_property
    def nbytes(self) -> int:
        tensors = self.checkpoint.tensors
        return sum((self.packed.get(name) or tensor).nbytes for name, tensor in tensors.items())

    @cached_property
    def text_side(self) -> TextSide:
        config = self.module.config
        text = config.get_text_config(decoder=True)
        has_decoder = config.is_encoder_decoder and not re.search(
            "Classification|QuestionAnswering", self.class_name
        )
        lengths = (getattr(text, key, None) for key in _POSITIONS)
        trained = next(
            (each for each in lengths if isinstance(each, int) and each > 0), _ANY_LENGTH
        )
        given = {key: value for key, value in config.to_dict().items() if value is not None}
        return TextSide(
            class_name=self.class_name,
            task=Seq2SeqLM() if has_decoder else CausalLM(),
            vocab_size=getattr(text, "vocab_size", None) or 0,
            width=getattr(text, "hidden_size", None) or 0,
            positions=Positions(trained, limit=None, extrapolates=False),
            predicts_tokens=self.generates,
            writes_text=self.generates and self.reads_tokens and not has_decoder,
            settings=text.to_dict() | given,
        )

    @cached_property
    def processor(self) -> Any:
        """What turns images and audio into its inputs."""
        if not self.is_of_transformers:
            raise JaxoffError(f"A {self.class_name} has no processor. Give tensors as its data.")
        failure = f"Images and audio need the processor of {self.assets.name or 'the model'}"
        with (
            self.assets.in_folder(without_code(self.config)) as folder,
            explaining(f"{failure}, which cannot be read"),
            quietly(),
        ):
            return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)


def tied_names(module: Any) -> list[list[str]]:
    """For each parameter, all the names that it has."""
    names: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return list(names.values())


def put_tensor(module: Any, name: str, tensor: torch.Tensor) -> None:
    """In the place of a parameter or a buffer."""
    path, _, last = name.rpartition(".")
    owner = module.get_submodule(path)
    if last in owner._parameters:
        tensor._is_param = True  # this is how PyTorch marks a parameter of another class
        owner._parameters[last] = tensor
    else:
        owner._buffers[last] = tensor
