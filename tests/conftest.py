import shutil
from types import SimpleNamespace

import pytest
from hypothesis import settings

import refzoo
from helpers import IS_SIMULATED, SMOL
from refzoo.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
settings.load_profile("seeded")
if IS_SIMULATED:
    import simulated_gpu

    simulated_gpu.install()


@pytest.hookimpl(tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    """pytest lists the skips by place and reason. With one place for all, each reason takes one line."""
    for report in terminalreporter.stats.get("skipped", []):
        _, _, reason = report.longrepr
        report.longrepr = ("tests", None, reason)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """What is timed on a machine that is busy with tests must not be remembered for its user."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REFZOO_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The path of a tiny checkpoint, written once: tiny("qwen3") is a folder, tiny("qwen3", "q8_0") a GGUF."""
    root = tmp_path_factory.mktemp("tiny")

    def path(architecture, quant=None):
        target = root / (f"{architecture}-{quant}.gguf" if quant else architecture)
        return target if target.exists() else refzoo.tiny(architecture, target, quant=quant)

    return path


@pytest.fixture
def folder(tiny, tmp_path):
    """A tiny folder of the test's own, to damage."""
    return lambda architecture: shutil.copytree(tiny(architecture), tmp_path / architecture)


@pytest.fixture(scope="session")
def smol():
    return refzoo.load(SMOL)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=printed.out, err=printed.err)

    return run
