import gc
import os
import sys
import warnings
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.docs")

os.environ.setdefault(
    "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "huggingface")
)
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # tiny models take longer to compile than to run
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # no test reads the source lines of a program
os.environ["OMP_NUM_THREADS"] = "1"  # for torch, beside the other test process
# The test processes and their children share one GPU.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# Tracing makes millions of objects that JAX's caches keep. At the usual thresholds, looking for
# garbage among them takes a tenth of the time.
gc.set_threshold(50_000, 20, 100)

TURNS = 24


def pytest_addoption(parser):
    parser.addoption(
        "--turn",
        type=int,
        help=f"Of the exhaustive tests, keep one in {TURNS}. Any {TURNS} turns in a row cover all.",
    )


def pytest_report_header(config):
    turn = config.getoption("turn")
    if turn is not None:
        return f"exhaustive tests: one in {TURNS}, by --turn {turn % TURNS}"


@pytest.hookimpl(tryfirst=True)  # so that -k and -m do not change whose turn it is
def pytest_collection_modifyitems(config, items):
    """Neighbours cost about the same, so dealing them out gives turns of about one length."""
    turn = config.getoption("turn")
    if turn is None:
        return
    exhaustive = [item for item in items if item.get_closest_marker("exhaustive")]
    waiting = set(exhaustive) - set(exhaustive[turn % TURNS :: TURNS])
    config.hook.pytest_deselected(items=list(waiting))
    items[:] = [item for item in items if item not in waiting]


@pytest.fixture(scope="session", autouse=True)
def _compilation_cache(tmp_path_factory):
    """Compiling is most of the suite's time, so the test processes and their children share the
    results.
    """
    import jax

    folder = str(
        tmp_path_factory.getbasetemp().parent
        / f"xla-{os.environ.get('PYTEST_XDIST_TESTRUNUID', 'own')}"
    )
    folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ.get(
        "JAXOFF_TEST_XLA_CACHE", folder
    )
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_configure():
    """Four devices for the tests that ask for them. A default device keeps the others on one."""
    import jax

    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_default_device", jax.devices()[0])
    # The tolerances are float32's, and the tests of bf16 ask for it.
    if jax.default_backend() != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")
        os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"


def pytest_runtest_setup(item):
    import jax

    if item.get_closest_marker("cpu_devices") and jax.default_backend() != "cpu":
        pytest.skip("it needs several CPU devices: set JAX_PLATFORMS=cpu")


@pytest.fixture(autouse=True)
def _optimized_for_real_sizes(request):
    """Users run with XLA's optimizations on, and at real sizes those choose other kernels.

    No other test has these sizes, so JAX's caches hold nothing for them, and may stay.
    """
    import jax

    optimize = any(map(request.node.get_closest_marker, ("download", "optimized")))
    jax.config.update("jax_disable_most_optimizations", not optimize)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


def _bound_executables(most_maps):
    """Each compiled function holds several memory maps, of which Linux allows 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > most_maps:
        import jax

        jax.clear_caches()


@pytest.fixture(scope="module", autouse=True)
def _room_for_the_next_module():
    yield
    _bound_executables(35_000)


@pytest.fixture(autouse=True)
def _room_for_a_slow_test(request):
    """Those of one module can pass the limit by themselves."""
    if request.node.get_closest_marker("slow"):
        _bound_executables(45_000)


@pytest.fixture
def small_heap():
    """For tests that collect garbage.

    A collection takes seconds if it looks at all that earlier tests have traced.
    """
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def work_root(tmp_path_factory, monkeypatch):
    """Each test has its own default folder for journals, so that none resumes another's job."""
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    return cache / "jaxoff"


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """A tiny random model of a family, with a tokenizer, as transformers saves it."""
    from tests.tiny import save_tiny

    root = tmp_path_factory.mktemp("models")

    def folder(family):
        return root / family if (root / family).exists() else save_tiny(root / family, family)

    return folder


@pytest.fixture
def early_loop(monkeypatch):
    """A CPU decodes in the compiled loop from as few tokens on as an accelerator does."""
    from jaxoff.runtime import decoding

    monkeypatch.setattr(decoding, "LEAST_FOR_LOOP_ON_CPU", decoding.LEAST_FOR_LOOP)


@pytest.fixture
def llama(folder_of):
    import jaxoff

    return jaxoff.load(folder_of("llama"))


@pytest.fixture
def run(capsys, monkeypatch):
    """The command in this process: its exit code, stdout and stderr."""
    from jaxoff.cli.main import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxoff", *map(str, arguments)])
        for name in ("formatwarning", "showwarning"):  # so that they are put back
            monkeypatch.setattr(warnings, name, getattr(warnings, name))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A server for the module's tests. Mark them with `tests.formats.ollama.needs_ollama`."""
    from tests.formats.ollama import serve

    with serve(tmp_path_factory.mktemp("ollama")) as server:
        yield server
