"""Running the lines of a shell example. `jaxoff` runs in this process."""

import argparse
import os
import re
import runpy
import shlex
import shutil
import subprocess
import tomllib
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest
import typer
from pip._internal.commands import create_command

from jaxoff.cli.commands import app
from tests.docs.examples import ROOT
from tests.formats import ollama

_COMMANDS = typer.main.get_command(app).commands
_HERE_DOCUMENT = r"cat [^\n]*<<'?(?P<end>\w+)'?[^\n]*\n(?s:.*?)\n(?P=end)"
# That bash may run as they are.
_LOCAL_PROGRAMS = ("cat", "cmp", "jq", "grep", "head", "tee", "echo")


class Shell:
    def __init__(self, run_jaxoff, pytest_config):
        self.run_jaxoff, self.pytest_config = run_jaxoff, pytest_config

    def run(self, command):
        for pattern, _, check in NOT_RUN:
            if re.search(pattern, command):
                return check(self, shlex.split(command))
        if re.fullmatch(_HERE_DOCUMENT, command):
            return _bash(command)
        # What follows a pipe or a redirection goes to bash, with the first program's output.
        first, rest = re.fullmatch(r"""((?:'[^']*'|"[^"]*"|[^|>])*)(.*)""", command).groups()
        program, *arguments = shlex.split(first)
        if program == "jaxoff":
            output = self._jaxoff(arguments)
        elif program == "llama-cli":
            output = _llama_cli(arguments)
        elif program.startswith("mlx_lm."):
            output = _mlx_lm(program, arguments)
        elif program == "ollama":
            output = _ollama(arguments)
        elif program in _LOCAL_PROGRAMS or re.match(r"\w+=\$\(python -c ", command):
            output = _bash(first)
        else:
            pytest.fail(f"tests/docs/shell.py neither runs {program!r} nor lists it in NOT_RUN.")
        return _bash(f"cat {rest}", output) if rest else None

    def _jaxoff(self, arguments):
        # Lines that write to the same placeholder are alternatives, and not steps.
        if arguments[2:3] in (["OUT"], ["out"]) and arguments[0] != "evaluate":
            shutil.rmtree(arguments[2], ignore_errors=True)
        code, output, log = self.run_jaxoff(*arguments)
        assert code == 0, log
        return output

    def check_jaxoff(self, words):
        name, *arguments = words[words.index("jaxoff") + 1 :]
        _COMMANDS[name].make_context(name, arguments)

    def check_synopsis(self, words):
        known = {
            flag
            for each in _COMMANDS[words[1]].params
            for flag in (*each.opts, *each.secondary_opts)
        }
        assert set(re.findall(r"--[\w-]+", " ".join(words))) <= known

    def check_pip(self, words):
        _, wanted = create_command(words[1]).parse_args(words[2:])
        extras = {
            extra
            for each in wanted
            for listed in re.findall(r"^\.\[(.*)]", each)
            for extra in listed.split(",")
        }
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert wanted and extras <= project["optional-dependencies"].keys()

    def check_pytest(self, words):
        paths = self.pytest_config._parser.parse(words[1:]).file_or_dir
        assert all((ROOT / path).exists() for path in paths)

    def check_benchmark(self, words):
        """The script runs until it has read its arguments."""
        script, *arguments = words[words.index("python") + 1 :]
        parse = argparse.ArgumentParser.parse_args

        def parse_and_stop(parser):
            parse(parser, arguments)
            raise _Parsed

        with (
            pytest.MonkeyPatch.context() as patch,
            mock.patch.dict(os.environ),
            chdir(ROOT),
            pytest.raises(_Parsed),
        ):
            patch.syspath_prepend(ROOT / "benchmarks")
            patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
            runpy.run_path(script, run_name="__main__")


class _Parsed(Exception):
    pass


# The commands that no test can run: a pattern, the reason, and what is checked in their place.
NOT_RUN = (
    (r"^pip install ", "it downloads packages, and .ci/run does the same", Shell.check_pip),
    (r"^pytest\b", "it would run this test again", Shell.check_pytest),
    (
        r"python benchmarks/",
        "it takes hours, or needs packages that the tests lack",
        Shell.check_benchmark,
    ),
    (r"--coordinator |\bsrun ", "it needs a cluster", Shell.check_jaxoff),
    (
        r"^jaxoff .*( \[(--|the )|\w\|\w)",
        "it is a synopsis, with brackets or choices",
        Shell.check_synopsis,
    ),
)


def commands_in(code):
    """Without comments. A command may go on over several lines, and `&&` parts two."""
    for found in re.finditer(rf"{_HERE_DOCUMENT}|.+", code.replace("\\\n", " ")):
        if found["end"]:
            yield found[0]
        else:
            line = re.match(r"""(?:'[^']*'|"[^"]*"|[^#])*""", found[0])[0]
            yield from filter(None, map(str.strip, line.split(" && ")))


def _bash(command, stdin=""):
    bash = ["bash", "-eo", "pipefail", "-c", command]
    done = subprocess.run(bash, input=stdin, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def _llama_cli(arguments):
    """For one short turn. Where llama.cpp is not installed, the file must at least be there."""
    assert Path(arguments[arguments.index("-m") + 1]).is_file()
    if not shutil.which("llama-cli"):
        return ""
    one_turn = ["--offline", "--single-turn", "--prompt", "Hi", "--predict", "1", "--threads", "1"]
    # A random model may write a byte that is no UTF-8, at which llama-cli aborts.
    one_letter = ["--seed", "0", "--grammar", "root ::= [a-z]"]
    return _bash(shlex.join(["llama-cli", *arguments, *one_turn, *one_letter]))


def _mlx_lm(program, arguments):
    module = pytest.importorskip(program)
    with mock.patch("sys.argv", [program, *arguments]):
        module.main()


def _ollama(arguments):
    """Against a server of the test's own."""
    if not ollama.INSTALLED:
        return ""
    (home := Path("ollama-home").resolve()).mkdir(exist_ok=True)
    with ollama.serve(home) as server:
        # An empty prompt only loads the model. A random one would never end its answer.
        prompt = [""] if arguments[0] == "run" else []
        return server.run(*arguments, *prompt)
