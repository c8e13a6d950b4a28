"""The `xgraph_golden` fixture, which compares graphs with files kept beside the tests."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path

import pytest

from xgraph.tools.golden import files
from xgraph.tools.golden.fixture import UPDATE_FLAG, Golden

_GOLDEN = pytest.StashKey[Golden]()
#: The options with which only some of a module's tests run.
_SELECTING = "keyword", "markexpr", "deselect", "lf", "stepwise", "setuponly"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("xgraph").addoption(
        UPDATE_FLAG, action="store_true", help="write golden files that are missing or differ"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Summary(config))


@pytest.fixture
def xgraph_golden(request: pytest.FixtureRequest) -> Golden:
    """Call it with a graph, and optionally inputs, to compare with this test's golden files."""
    test = request.node.nodeid.partition("::")[2]
    golden = Golden(files.folder_of(request.path), test, request.config.getoption(UPDATE_FLAG))
    request.node.stash[_GOLDEN] = golden
    return golden


class _Summary:
    """Tells what was written, and what is left over. Reports carry that, even from pytest-xdist."""

    def __init__(self, config: pytest.Config) -> None:
        self._root = config.invocation_params.dir
        self._is_partial = any("::" in argument for argument in config.args) or any(
            config.getoption(name, None) for name in _SELECTING
        )
        self._modules: set[Path] = set()
        self._used: set[Path] = set()
        self._unfinished: set[tuple[Path, str]] = set()
        self._notes: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        golden = item.stash.get(_GOLDEN, None) if report.when == "teardown" else None
        record = [golden.used, golden.notes] if golden else [[], []]
        vars(report)["xgraph_golden"] = [str(item.path), *record]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        module, used, notes = getattr(report, "xgraph_golden", [report.fspath, [], []])
        self._modules.add(Path(module))
        self._used.update(map(Path, used))
        self._notes += notes
        if not report.passed:
            self._unfinished.add((Path(module), report.nodeid.partition("::")[2]))

    def pytest_deselected(self) -> None:
        self._is_partial = True

    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter, exitstatus: int, config: pytest.Config
    ) -> None:
        lines = self._notes.copy()
        if config.getoption(UPDATE_FLAG) and self._used and not lines:
            lines.append("no golden file was changed")
        may_have_stopped = exitstatus == pytest.ExitCode.INTERRUPTED or (
            exitstatus and config.getoption("maxfail")
        )
        if not (self._is_partial or may_have_stopped):
            unused = files.unused(self._modules, self._used, self._unfinished)
            lines += [f"unused {path}" for path in unused]
        if lines:
            terminalreporter.section("xgraph golden files")
        for line in lines:
            terminalreporter.line(line.replace(f" {self._root}/", " ", 1))
