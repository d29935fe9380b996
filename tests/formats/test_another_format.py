"""Planning and the jobs know a format only by what it says of itself."""

import json
import re
from pathlib import Path

import numpy as np

import jaxoff
from jaxoff import Config
from jaxoff.formats import registry
from jaxoff.formats.base import Format
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.planning.layers import choose_layers


class Coarse(Format):
    """It has two widths and one group size, and stores a byte of padding with each code."""

    name = "coarse"
    widths = (2, 6)
    group_size = 16
    own_runtime = "coarse.cpp"

    def is_default_for(self, architecture, kinds, grids):
        return True

    def runtimes(self, grids):
        return ("coarse.cpp", "coarse.js")

    def runtime_obstacles(self, params, grids):
        return {"coarse.js": f"it has no {params.architecture.model_type}"}

    def write_layer(self, architecture, layer, kernel):
        size = kernel.nbytes + kernel.size
        return {"blob": LazyTensor((size,), np.uint8, lambda: np.zeros(size, np.uint8))}


def test_a_new_format_is_planned_by_its_own_widths_and_bytes(tmp_path, llama, monkeypatch):
    # This stands for its line in FORMAT_NAMES.
    monkeypatch.setitem(registry.FORMATS, "coarse", Coarse())
    assert jaxoff.plan(llama, Config(method="rtn")).runtime_notes["coarse.cpp"] == (
        "no: it needs --format coarse"
    )
    monkeypatch.setattr(registry.FORMATS["compressed-tensors"], "is_default_for", lambda *_: False)
    cfg = Config(max_size=190_000, method="rtn")
    chosen = choose_layers(llama, cfg)
    assert chosen.choices.labels == (2, 6)
    assert {(grid.bits, grid.group_size) for grid in chosen.grids.values()} == {(2, 16), (6, 16)}
    # The first set is q, k and v: 64 x 128 weights, with a float32 scale for each 16.
    assert chosen.choices.cost[0].tolist() == [8192 * (bits + 2 + 8) // 8 for bits in (2, 6)]
    planned = jaxoff.plan(llama, cfg)
    assert planned.runtimes == ("coarse.cpp",)
    assert planned.runtime_notes["coarse.js"] == "no: it has no llama"
    assert 170_000 < planned.output_bytes <= 190_000
    folder = jaxoff.export(jaxoff.quantize(llama, Config(bits=2, method="rtn")), tmp_path)
    assert json.loads((folder / "jaxoff.json").read_text())["format"] == "coarse"
    assert "in coarse.js: it has no llama." in (folder / "README.md").read_text()


def test_nothing_outside_a_format_imports_it():
    root = Path(jaxoff.__file__).parent
    modules = "|".join(name.replace("-", "_") for name in registry.FORMATS)
    importers = {
        path.relative_to(root).parts[0]
        for path in root.rglob("*.py")
        if re.search(rf"jaxoff\.formats\.({modules})\b", path.read_text())
    }
    assert importers == {"formats"}
