import pytest
import update_report


def pytest_addoption(parser):
    add = parser.getgroup("sgdhess_fused benchmarks").addoption
    add("--device", default="cpu", help="cpu or cuda")
    add(
        "--models",
        default="resnet20,resnet20x10,resnet50,gpt2",
        help="update: from bench/shapes.py",
    )
    add("--dtypes", default="float32,bfloat16", help="update: the weights' dtypes")
    add("--cases", default="", help="update: from bench/contenders.py; all by default")
    add("--contenders", default="", help="update: such as native,copy; all by default")


RESULTS = pytest.StashKey[list]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    outcome = yield
    benchmark = item.funcargs.get("benchmark")
    if benchmark is not None and benchmark.stats is not None:
        item.config.stash.setdefault(RESULTS, []).append(
            benchmark.stats.as_dict(include_data=False)
        )
    return outcome


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if rows := update_report.rows_of(config.stash.get(RESULTS, [])):
        terminalreporter.write_line(update_report.table(rows))
