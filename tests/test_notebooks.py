"""Each notebook's first cell holds its sizes, which are made small here."""

import gc
from pathlib import Path

import gguf
import nbclient
import nbformat
import pytest

import jaxoff
from tests.formats.test_gguf import model_of
from tests.tiny import SQUARE

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
pytestmark = pytest.mark.slow


def executed(name, sizes, folder, check="pass"):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    # The kernel looks for garbage as seldom as the tests do.
    cells[0].source = f"import gc\ngc.set_threshold{gc.get_threshold()}\n{sizes}"
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    nbclient.execute(notebook, cwd=folder, timeout=300, coalesce_streams=True)
    return cells


@pytest.mark.exhaustive
def test_the_quickstart_writes_the_same_text_in_jax_and_in_pytorch(tmp_path, folder_of):
    cells = executed(
        "quickstart", f"model_id, samples, seq_len = {str(folder_of('llama'))!r}, 32, 24", tmp_path
    )
    in_jax, in_torch = (cell.outputs[-1]["data"]["text/plain"] for cell in cells[-2:])
    assert in_jax == in_torch


@pytest.mark.exhaustive
def test_the_sweep_ends_with_a_table_and_a_picture(tmp_path, folder_of):
    sizes = f"model_id, samples, seq_len = {str(folder_of('llama'))!r}, 32, 24"
    check = (
        "assert results[8].report.held_out_kl < results[4].report.held_out_kl < "
        "results[3].report.held_out_kl"
    )
    table, picture = (
        cell.outputs[-1]["data"]
        for cell in executed("memory_and_widths", sizes, tmp_path, check)[-2:]
    )
    assert "held-out KL" in table["text/html"]
    assert "image/png" in picture


@pytest.mark.exhaustive
def test_the_smallest_gguf_file_that_is_close_enough_is_exported(tmp_path):
    source = jaxoff.export(model_of(**SQUARE), tmp_path / "source")
    sizes = (
        f"model_id, samples, seq_len = {str(source)!r}, 32, 32\nrecipes, most_kl = ['Q8_0', "
        "'Q4_0'], 1e-3"
    )
    check = (
        "assert sizes['Q4_0'] < sizes['Q8_0'] and scores['Q4_0'].kl > most_kl > scores['Q8_0'].kl"
    )
    executed("choosing_a_gguf_size", sizes, tmp_path, check)
    assert gguf.GGUFReader(tmp_path / "chosen" / "model.gguf").fields[
        "general.file_type"
    ].contents() == (gguf.LlamaFileType.MOSTLY_Q8_0)
