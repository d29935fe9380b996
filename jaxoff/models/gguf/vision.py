"""The terms in which a multimodal family says what its vision tower is in llama.cpp."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxoff.models.architecture import Architecture
from jaxoff.models.gguf.metadata import MAX_BLOCKS, Entries, Metadata, UnsupportedError

COLOURS = 3
# The normalization that several image processors take by default.
CLIP_COLOURS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# llama.cpp has only the approximation by tanh, which is within 5e-4 of the exact GELU.
GELUS = ("gelu", "gelu_pytorch_tanh", "gelu_new")


class TowerTensor(NamedTuple):
    """How a tensor of the vision file comes from one of the checkpoint.

    Attributes:
        source: the `tower_key` of the checkpoint's tensor.
        source_shape: the shape that the config gives it.
        shape: its shape in the file, which has the same values in a row unless `to_file` is given.
        is_linear: llama.cpp only multiplies by it, and so takes it in 16 bits too.
        to_file: a function of the checkpoint's values.
    """

    source: str
    source_shape: tuple[int, ...]
    shape: tuple[int, ...]
    is_linear: bool = False
    to_file: Callable[[np.ndarray], np.ndarray] | None = None


TowerTensors = dict[str, TowerTensor]  # by llama.cpp's names


class VisionTower(ABC):
    """A tower and its projector. A subclass that sets `model_types` is found by that alone.

    An instance reads one model's settings. It raises `UnsupportedError` for any with which
    llama.cpp would compute something else than transformers.

    Attributes:
        model_types: those of the multimodal checkpoints that have this tower.
        projector: its name in llama.cpp.
        defaults: what transformers takes for keys that `vision_config` leaves out.
        depth_key: the key of the number of blocks. `heads_key` and `activation_key` are alike.
        image_processors: the classes that prepare its pictures, without "ImageProcessor".
        processor_defaults: what those take for keys that their settings leave out.
        markers: the tokens that llama.cpp puts around a picture.
        token_rows: the file's tensors that repeat a row of the token table, each with its token.
        caveat: where llama.cpp misreads the pictures of every model of the family.
    """

    model_types: ClassVar[tuple[str, ...]]
    projector: ClassVar[str]
    defaults: ClassVar[dict[str, Any]]
    depth_key: ClassVar[str] = "num_hidden_layers"
    heads_key: ClassVar[str] = "num_attention_heads"
    activation_key: ClassVar[str] = "hidden_act"
    image_processors: ClassVar[tuple[str, ...]]
    processor_defaults: ClassVar[dict[str, Any]]
    markers: ClassVar[tuple[str, ...]]
    token_rows: ClassVar[dict[str, str]] = {}
    caveat: ClassVar[str | None] = None

    def __init__(self, architecture: Architecture, processor: Mapping[str, Any]) -> None:
        """`processor` has the settings of the image processor."""
        vision_config = architecture.config.get("vision_config")
        if not isinstance(vision_config, Mapping):
            raise UnsupportedError("the config has no vision_config")
        self.architecture = architecture
        self.outer = _settings("", architecture.config)
        self.config = _settings("vision_config.", self.defaults, vision_config)
        self.processor = _settings("the image processor's ", self.processor_defaults, processor)
        self.width = self.config.size("hidden_size")
        self.mlp_width = self.config.size("intermediate_size")
        self.depth = self.config.size(self.depth_key, most=MAX_BLOCKS)
        self.heads = self.config.size(self.heads_key)
        self.patch_size = self.config.size("patch_size")

    @abstractmethod
    def own_entries(self) -> Entries:
        """The image size, the norms' epsilon, and the keys that only this projector has."""

    @abstractmethod
    def tensors(self) -> TowerTensors:
        """All of the file's but the `token_rows`."""

    def entries(self) -> Entries:
        """The header's keys, without "clip." in front."""
        activation = require(self.config, self.activation_key, *GELUS, "silu")
        mean, deviation = self._normalization()
        return {
            "has_vision_encoder": True,
            "projector_type": self.projector,
            "use_gelu" if activation in GELUS else "use_silu": True,
            "vision.embedding_length": self.width,
            "vision.feed_forward_length": self.mlp_width,
            "vision.block_count": self.depth,
            "vision.attention.head_count": self.heads,
            "vision.patch_size": self.patch_size,
            "vision.projection_dim": self.architecture.width,
            "vision.image_mean": mean.tolist(),
            "vision.image_std": deviation.tolist(),
            **self.own_entries(),
        }

    def require_rope(self, theta: float) -> None:
        """No key gives llama.cpp the base of a tower's RoPE."""
        given = self.config.value("rope_parameters", "an object", _is_object, {})
        legacy = {"rope_theta": self.config.number("rope_theta", theta)}
        rope = _settings("vision_config.rope_parameters.", legacy, given)
        require(rope, "rope_theta", theta)
        require(rope, "rope_type", "axial", "default")

    def _normalization(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation of each colour, for bytes that are divided by 255."""
        processor = self.processor
        kinds = [
            f"{name}ImageProcessor{backend}"
            for backend in ("", "Fast", "Pil")
            for name in self.image_processors
        ]
        processor.value("image_processor_type", kinds[0], lambda kind: kind in kinds, None)
        require(processor, "do_resize", True)
        mean = np.zeros(COLOURS)
        deviation = np.ones(COLOURS)
        if processor.flag("do_normalize", True):
            mean += processor.value("image_mean", "three numbers", _is_colour)
            deviation *= processor.value("image_std", "three positive numbers", _is_deviation)
        factor = 1.0
        if processor.flag("do_rescale", True):
            factor = processor.number("rescale_factor", 1 / 255)
        return mean / (255 * factor), deviation / (255 * factor)


def require(settings: Metadata, key: str, *allowed: Any) -> Any:
    """A setting of which llama.cpp has only these values. The first is its default."""
    expected = f"{' or '.join(map(repr, allowed))} for llama.cpp"
    return settings.value(key, expected, lambda value: value in allowed, allowed[0])


def unchanged(source: str, *shape: int) -> TowerTensor:
    return TowerTensor(source, shape, shape)


def linear(name: str, module: str, outputs: int, inputs: int, has_bias: bool) -> TowerTensors:
    shape = (outputs, inputs)
    tensors = {f"{name}.weight": TowerTensor(f"{module}.weight", shape, shape, is_linear=True)}
    if has_bias:
        tensors[f"{name}.bias"] = unchanged(f"{module}.bias", outputs)
    return tensors


def norm(name: str, module: str, width: int, has_bias: bool) -> TowerTensors:
    parts = ("weight", "bias") if has_bias else ("weight",)
    return {f"{name}.{part}": unchanged(f"{module}.{part}", width) for part in parts}


def _settings(prefix: str, *sources: Mapping[str, Any]) -> Metadata:
    """A later source counts for more. Messages have `prefix` before each key."""
    entries = {
        prefix + key: value
        for source in sources
        for key, value in source.items()
        if value is not None
    }
    return Metadata(entries, prefix, (), {})


def _is_object(value: Any) -> bool:
    return isinstance(value, Mapping)


def _is_colour(value: Any) -> bool:
    """One number stands for all three colours."""
    numbers = value if isinstance(value, list) else [value] * COLOURS
    is_finite = all(type(each) in (int, float) and abs(each) < math.inf for each in numbers)
    return len(numbers) == COLOURS and is_finite


def _is_deviation(value: Any) -> bool:
    return _is_colour(value) and np.min(value) > 0
