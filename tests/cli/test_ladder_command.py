"""Several sizes, and the gate, from the command line."""

import json

import numpy as np
import pytest

import jaxoff
from tests.formats.test_gguf import model_of
from tests.tiny import SQUARE, TOKENS, rounded


@pytest.fixture
def source(tmp_path):
    np.save(tmp_path / "tokens.npy", TOKENS)
    return jaxoff.export(model_of(**SQUARE), tmp_path / "Tiny", "dense")


def test_a_ladder_is_planned_made_and_repeated_from_its_record(run, tmp_path, source):
    data = "--data", tmp_path / "tokens.npy"
    sizes = "--recipe", "Q4_0", "--max-size", "83kB", "--method", "rtn", *data
    planned = json.loads(run("plan", source, *sizes, "--json")[1])["sizes"]
    code, printed, log = run("quantize", source, tmp_path / "out", *sizes, "--json")
    assert code == 0, log
    made = {size["tag"]: size for size in json.loads(printed)["sizes"]}
    assert made.keys() == planned.keys() == {"83KB", "Q4_0"}
    assert made["83KB"]["bytes"] <= 83_000
    assert made["Q4_0"]["bytes"] == pytest.approx(planned["Q4_0"]["output_bytes"], rel=0.02)

    again = "--config", tmp_path / "out" / "jaxoff.json", *data
    assert run("quantize", source, tmp_path / "again", *again)[0] == 0
    for name in ("Tiny-Q4_0.gguf", "Tiny-83KB.gguf"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "out" / name).read_bytes()
    # A flag for a size takes the place of all the file's sizes.
    assert run("quantize", source, tmp_path / "one", *again, "--max-size", "83kB")[0] == 0
    assert [path.name for path in (tmp_path / "one").glob("*.gguf")] == ["model.gguf"]


def test_evaluate_fails_past_max_kl_after_it_has_printed(run, tmp_path, source):
    params = rounded(jaxoff.load(source), bits=3, symmetric=False)
    kl = jaxoff.evaluate(params, TOKENS, reference=jaxoff.load(source)).kl
    job = "evaluate", jaxoff.export(params, tmp_path / "out"), "--data", tmp_path / "tokens.npy"
    assert run(*job, "--max-kl", kl)[0] == 2
    job += "--reference", source
    assert run(*job, "--max-kl", "nan")[0] == 2
    assert run(*job, "--max-kl", 1.01 * kl)[0] == 0
    code, printed, log = run(*job, "--max-kl", 0.99 * kl)
    assert code == 1 and "kl_p99" in printed and "has a KL of" in log


def test_widths_for_mlx_are_repeated_joined_and_read_from_the_record(run, tmp_path, source):
    out = tmp_path / "out"
    common = ("--format", "mlx", "--method", "rtn")
    assert run("quantize", source, out, *common, "--bits", 4, "--bits", 8)[0] == 0
    assert run("quantize", source, out, *common, "--bits", 6)[0] == 0
    record = json.loads((out / "jaxoff.json").read_text())
    assert [size["tag"] for size in record["sizes"]] == ["4bit", "6bit", "8bit"]
    planned = run("plan", source, "--config", out / "jaxoff.json", "--json")[1]
    assert list(json.loads(planned)["sizes"]) == ["4bit", "6bit", "8bit"]
    assert "give one of its sizes" in run("inspect", out)[2]
    assert "only in the format 'mlx'" in run("plan", source, "--bits", 4, "--bits", 8)[2]
