"""Each notebook's first cell holds its sizes, which are made small here."""

from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
pytestmark = pytest.mark.slow


def executed(name, sizes, folder, check="pass"):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    cells[0].source = sizes
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    nbclient.execute(notebook, cwd=folder, timeout=300, coalesce_streams=True)
    return cells


@pytest.mark.exhaustive
def test_the_quickstart_writes_the_same_text_in_jax_and_in_pytorch(tmp_path, folder_of):
    cells = executed("quickstart", f"model_id, samples, seq_len = {str(folder_of('llama'))!r}, 32, 24", tmp_path)
    in_jax, in_torch = (cell.outputs[-1]["data"]["text/plain"] for cell in cells[-2:])
    assert in_jax == in_torch


@pytest.mark.exhaustive
def test_the_sweep_ends_with_a_table_and_a_picture(tmp_path, folder_of):
    sizes = f"model_id, samples, seq_len = {str(folder_of('llama'))!r}, 32, 24"
    check = "assert results[8].report.held_out_kl < results[4].report.held_out_kl < results[3].report.held_out_kl"
    table, picture = (cell.outputs[-1]["data"] for cell in executed("memory_and_widths", sizes, tmp_path, check)[-2:])
    assert "held-out KL" in table["text/html"]
    assert "image/png" in picture


def test_block_ap_beats_rounding_on_the_vision_transformer(tmp_path):
    cells = executed(
        "own_flax_model",
        "depth, steps, epochs = 1, 100, 2",
        tmp_path,
        "assert errors['block_ap'] < 0.8 * errors['rtn']",
    )
    assert "block_ap" in cells[-1].outputs[-1]["text"]
