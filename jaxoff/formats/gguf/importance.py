"""An importance matrix as `llama-imatrix` writes it, and as `llama-quantize --imatrix` takes it."""

from pathlib import Path

import numpy as np

from jaxoff.core.gguf_package import import_gguf
from jaxoff.formats.gguf.descriptions import description_of
from jaxoff.formats.gguf.layout import slots_of
from jaxoff.formats.importance import Importance
from jaxoff.models.architecture import Architecture


def write_importance(path: Path, architecture: Architecture, importance: Importance) -> None:
    writer = import_gguf().GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    # llama.cpp names its file of text here. The user's files are private.
    writer.add_array("imatrix.datasets", ["the calibration samples of jaxoff"])
    writer.add_uint32("imatrix.chunk_count", importance.samples)
    writer.add_uint32("imatrix.chunk_size", importance.length)
    for slot in slots_of(architecture):
        if slot.leaves[0] not in importance.sums:
            continue
        sums = np.stack([importance.sums[leaf] for leaf in slot.leaves])  # a row for each expert
        alike = (
            slot.names[0].replace(f".{layer}.", f".{other}.")
            for other, layer in description_of(architecture).reads_like.items()
        )
        for name in dict.fromkeys((*slot.names, *alike)):
            writer.add_tensor(f"{name}.in_sum2", slot.inputs_to_file(sums[:, :-1].copy()))
            writer.add_tensor(f"{name}.counts", sums[:, -1:].copy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
