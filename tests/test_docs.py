"""Every fenced example in the README and the docs is run: a page at a time, from top to bottom, in
an empty folder.

A new example needs no entry anywhere. If it takes a model, a file or a variable as given, add that
to `docs/stand_ins.py`. A command that no test can run goes into `NOT_RUN` in `docs/shell.py`, with
its reason.
"""

import json
import re
import socket
import tomllib
from pathlib import Path

import huggingface_hub.constants
import pytest

from jaxoff.core.effort import EFFORTS
from jaxoff.planning import workloads
from tests.docs import stand_ins
from tests.docs.examples import PAGES, examples_in, file_name_of
from tests.docs.shell import NOT_RUN, Shell, commands_in

pytestmark = pytest.mark.slow
READERS = {"toml": tomllib.loads, "json": json.loads}  # of the examples that show a file


@pytest.fixture(autouse=True)
def _no_network(monkeypatch, tmp_path):
    """Nor a cache of the Hub, in which a model that has no stand-in might be found."""

    def refuse(*arguments, **_):
        pytest.fail(f"An example tried to reach {arguments}. Give it a stand-in.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture(autouse=True)
def _few_samples(monkeypatch):
    for name, effort in EFFORTS.items():
        counts = (stand_ins.SAMPLES,) * 2
        monkeypatch.setitem(EFFORTS, name, effort._replace(drawn=counts, written=counts))
    for name in ("DRAWN_LENGTH", "WRITTEN_LENGTH"):
        monkeypatch.setattr(workloads, name, (stand_ins.LENGTH,) * 2)


@pytest.fixture
def run_page(run, pytestconfig, monkeypatch, tmp_path):
    def run_page(page):
        shell, variables = Shell(run, pytestconfig), stand_ins.Variables(__name__="example")
        examples = sorted(examples_in(page), key=lambda example: example.language not in READERS)
        for example in examples:
            try:
                run_example(example, shell, variables)
            except BaseException as error:
                error.add_note(f"In the example at {example.place}")
                raise

    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    return run_page


def run_example(example, shell, variables):
    if example.language == "python":
        code = stand_ins.prepare(example.code)
        # With the page's line numbers.
        exec(compile("\n" * example.line + code, example.page, "exec"), variables)
    elif example.language == "sh":
        for command in commands_in(stand_ins.prepare(example.code)):
            shell.run(command)
    elif example.language in READERS:
        READERS[example.language](example.code)
        if name := file_name_of(example):
            Path(name).write_text(stand_ins.prepare(example.code))
    else:
        pytest.fail(f"Nothing runs an example in {example.language!r}.")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=page.name, marks=[pytest.mark.cpu_devices] * (page.name == "parallel.md")
        )
        for page in PAGES
        if examples_in(page)
    ],
)
def test_the_examples_run(run_page, page):
    run_page(page)


def test_each_exception_is_still_needed():
    examples = [example for page in PAGES for example in examples_in(page)]
    commands = [
        command for each in examples if each.language == "sh" for command in commands_in(each.code)
    ]
    assert [
        pattern for pattern, *_ in NOT_RUN if not any(re.search(pattern, each) for each in commands)
    ] == []
    assert [
        old
        for old in stand_ins.REPLACEMENTS
        if not any(re.search(old, each.code) for each in examples)
    ] == []


@pytest.mark.parametrize(
    ("language", "code", "message"),
    [
        ("python", "jaxoff.Config(width=4)", "unexpected keyword argument 'width'"),
        ("python", "jaxoff.load('nobody/no-stand-in')", "could not be fetched"),
        ("sh", "echo fine && jaxoff inspect MODEL --all", "No such option"),
        ("sh", "jaxoff inspect MODEL | grep 'not there'", "assert 1 == 0"),
        ("", "jaxoff inspect MODEL [--all]", "--all"),
        ("sh", "srun jaxoff quantize MODEL OUT --all", "No such option"),
        ("sh", 'pip install ".[everything]"', "everything"),
        ("sh", "pytest tests/no_such_file.py", "assert False"),
        ("sh", "python benchmarks/texts.py one-argument", "2"),
        ("sh", "make", "neither runs 'make'"),
        ("toml", "bits = ", "Invalid value"),
        ("rust", "fn main() {}", "Nothing runs"),
    ],
)
def test_a_broken_example_fails(run_page, tmp_path, language, code, message):
    (page := tmp_path / "page.md").write_text(f"- In a list:\n\n  ```{language}\n  {code}\n  ```\n")
    with pytest.raises(BaseException, match=message) as caught:
        run_page(page)
    assert caught.value.__notes__ == ["In the example at page.md:3"]
