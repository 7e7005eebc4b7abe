"""Options and fixtures of the benchmarks, which run only under `pytest --benchmark`."""

import os
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parent
PLAN = pytest.StashKey()
REPORT = pytest.StashKey()

# What holds the baselines to the instruction set that FMGNN_CPU_ISA=avx2 gives the kernels.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}
# OpenBLAS reads its variable when NumPy is imported, which is before pytest has parsed its options.
if "--benchmark" in sys.argv and os.environ.get("FMGNN_CPU_ISA") == "avx2":
    os.environ.update(AVX2)


def pytest_addoption(parser):
    add = parser.getgroup("fmgnn-fast benchmarks (write paths as --option=PATH)").addoption
    add("--benchmark", action="store_true", help="run the benchmarks, and not the tests")
    add("--device", default="auto", help="cpu, cuda or cuda:N; auto takes a GPU if there is one")
    add("--size", choices=("tiny", "default", "large"), default="default", help="tiny rehearses")
    add("--long", action="store_true", help="also the comparisons that a CPU's run leaves out")
    add("--contenders", help="only these back ends or kinds, as in ours,floor,compiled")
    add("--rounds", type=int, help="time every contender this often, however slow it is")
    add("--dropout", type=float, default=0.0, help="the dropout of the models in a training step")
    add("--root", type=Path, help="the data sets; without it, generated graphs of their sizes")
    add("--report", type=Path, default="build/bench.json", help="JSON, and a .md table beside it")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: at the default size, a CPU runs it only with --long")
    config.addinivalue_line("markers", "headline: one of the CPU's main figures, for -m headline")
    if not config.option.benchmark:
        return
    if not config.pluginmanager.hasplugin("benchmark"):
        raise pytest.UsageError(
            "--benchmark needs pytest-benchmark: install the extra, fmgnn-fast[bench]"
        )
    if config.args_source != pytest.Config.ArgsSource.ARGS:
        config.args = [str(BENCH)]
    # The kernels ask for huge pages, so everyone gets them. Torch reads this as it first allocates.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from harness.plan import Plan
    from harness.report import Report

    try:
        plan = config.stash[PLAN] = Plan.from_options(config.option)
    except ValueError as error:
        raise pytest.UsageError(error) from None
    config.stash[REPORT] = Report(plan, config.option.report)
    config.option.benchmark_quiet = True
    for message in ("Sparse CSR tensor support", "Sparse invariant checks", ".*torch.jit.script"):
        config.addinivalue_line("filterwarnings", f"ignore:{message}")


def pytest_ignore_collect(collection_path, config):
    return True if BENCH in collection_path.parents and not config.option.benchmark else None


def pytest_pycollect_makemodule(module_path, parent):
    if not parent.config.option.benchmark:
        raise pytest.UsageError(f"{module_path.name} holds benchmarks: add --benchmark")


def pytest_collection_modifyitems(config, items):
    plan = config.stash.get(PLAN, None)
    if plan and plan.size == "default" and not (plan.on_gpu or config.option.long):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


def pytest_generate_tests(metafunc):
    if "variant" in metafunc.fixturenames:
        metafunc.parametrize("variant", metafunc.config.stash[PLAN].variants, ids=str)


def pytest_terminal_summary(terminalreporter, config):
    if report := config.stash.get(REPORT, None):
        terminalreporter.section("comparisons")
        terminalreporter.write(f"{report.markdown()}\nWritten to {report.path}\n")


@pytest.fixture
def plan(request):
    return request.config.stash[PLAN]


@pytest.fixture
def compare(request, plan):
    """Checks, times and reports a `Comparison`."""
    from harness import runner

    request.applymarker(pytest.mark.benchmark(timer=runner.clock))
    benchmark = request.getfixturevalue("benchmark")

    def run(comparison):
        rows = runner.run(comparison, plan, benchmark.pedantic)
        name = request.node.name.removeprefix("test_")
        benchmark.extra_info.update(request.config.stash[REPORT].add(name, comparison, rows))

    yield run
    runner.release_memory()
