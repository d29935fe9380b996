from pathlib import Path

import nbclient
import nbformat

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def test_the_quickstart_writes_the_same_text_in_jax_and_in_pytorch(tmp_path, folder_of):
    notebook = nbformat.read(NOTEBOOKS / "quickstart.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    cells[0].source = f"model_id, samples, seq_len = {str(folder_of('llama'))!r}, 32, 24"
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    in_jax, in_torch = (cell.outputs[-1]["data"]["text/plain"] for cell in cells[-2:])
    assert in_jax == in_torch
