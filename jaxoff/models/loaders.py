"""What the loaders of other programs make of a family. Formats go by this, and not by its name."""

from dataclasses import dataclass

ONE_HEAD_DIM = "allow_global_per_layer_attribute_access"


@dataclass(frozen=True)
class Loaders:
    """The defaults are those of an ordinary decoder in transformers and vLLM.

    Attributes:
        gptq: GPTQ's runtimes are known to compute it rightly.
        flax: transformers 4 has a Flax class with the same names for its leaves.
        vllm: vLLM has the family.
        vllm_names: pairs of endings of layers' names. To find the grid of the first, vLLM also
            looks up the second, even where the model has no such layer.
        reads_weights_itself: its code in transformers reads the `weight` of a linear layer, which
            a packed layer does not have.
        compressed_tensors_fault: why no loader gives the model from that format, as a clause.
        came_as_own_code: its makers' checkpoints carry the code that transformers has since taken
            in, under the same names of classes.
        heads_differ: its blocks have heads of different widths, so its config in transformers
            refuses to give one `head_dim` unless it has `ONE_HEAD_DIM` set.
    """

    gptq: bool = False
    flax: bool = False
    vllm: bool = True
    vllm_names: tuple[tuple[str, str], ...] = ()
    reads_weights_itself: bool = False
    compressed_tensors_fault: str | None = None
    came_as_own_code: bool = False
    heads_differ: bool = False
