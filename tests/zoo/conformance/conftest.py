import os
from unittest import mock

import pytest
from filelock import FileLock

import refzoo
from refzoo.conformance import cases, writing


@pytest.fixture(scope="session")
def written_suite(tmp_path_factory):
    """An architecture's suite, which is written once for all workers. No test may change it."""
    own = tmp_path_factory.getbasetemp()
    root = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def folder(architecture):
        path = root / f"suite-{architecture}"
        with FileLock(f"{path}.lock"):
            return path if path.exists() else refzoo.suite(path, architecture)

    return folder


@pytest.fixture(scope="session")
def write_only():
    """Writes a Qwen3 suite of the named cases. Each has its own seed, and so is as in the whole suite."""

    def write(folder, names, **options):
        def chosen(config):
            return [plan for plan in cases.cases_for(config) if plan.name in names]

        with mock.patch.object(writing, "cases_for", chosen):
            return refzoo.suite(folder, "qwen3", **options)

    return write
