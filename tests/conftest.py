"""One suite, for the emulator or with `--gpu` for a GPU."""

import json
import os
from pathlib import Path

import pytest

from support import devices
from support.devices import SESSION


def pytest_addoption(parser):
    flags = {
        "--gpu": "run kernels on the GPU, not the emulator",
        "--stand-in": "with --gpu, take the stand-in driver for the GPU",
        "--tensor-core-rounding": "have the emulator round as tensor cores do",
    }
    for flag, text in flags.items():
        parser.addoption(flag, action="store_true", help=text)
    parser.addoption(
        "--plant", action="append", default=[], help="DEFECT=CONFIG, with --stand-in; see DEFECTS"
    )
    parser.addoption("--results", type=Path, help="append each outcome to this file, as JSON")


def pytest_configure(config):
    config.addinivalue_line("markers", "device(**settings): `cf.emulate`'s settings for `device`")
    config.addinivalue_line("markers", "emulated: needs the emulator, so is skipped with --gpu")
    config.addinivalue_line("markers", "gpu: needs a GPU, so is skipped without --gpu")
    config.addinivalue_line("markers", "large: too large for the stand-in driver")
    SESSION.gpu = devices.Gpu if config.option.gpu else None
    SESSION.tensor_core_rounding = config.option.tensor_core_rounding
    if config.option.stand_in:
        from support import rehearsal

        SESSION.gpu = rehearsal.StandInGpu
        rehearsal.begin(config.option.plant)
    if results := config.option.results:
        SESSION.culprits = results.with_suffix(".culprits")
        if not hasattr(config, "workerinput"):
            config.pluginmanager.register(Results(results))


def reason_for(report):
    if report.when == "???":  # xdist's report of a worker that has ended
        return "its process died, or hung and was ended"
    if isinstance(report.longrepr, tuple):  # a skip
        return report.longrepr[2]
    if crash := getattr(report.longrepr, "reprcrash", None):
        return crash.message
    return report.longreprtext.rpartition("\n")[2] if report.failed else ""


class Results:
    """Writes each test's outcome at once, so that a run that is killed loses none."""

    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            record = {
                "test": report.nodeid,
                "outcome": report.outcome,
                "seconds": round(report.duration, 2),
                "reason": reason_for(report),
                "details": report.longreprtext[-4000:] if report.failed else "",
                "properties": dict(report.user_properties),
            }
            with self.path.open("a") as file:
                print(json.dumps(record), file=file)

    def pytest_collectreport(self, report):
        if report.failed:
            report.duration, report.user_properties = 0, []
            self.pytest_runtest_logreport(report)


def pytest_runtest_setup(item):
    if SESSION.gpu and item.get_closest_marker("emulated"):
        pytest.skip("needs the emulator")
    if not SESSION.gpu and item.get_closest_marker("gpu"):
        pytest.skip("needs --gpu")
    if item.config.option.stand_in and item.get_closest_marker("large"):
        pytest.skip("too large for the stand-in driver")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """After a fault, every later test of the process would fail. xdist replaces one that ends."""
    result = yield
    if SESSION.has_lost_gpu:
        if hasattr(item.config, "workerinput"):
            os._exit(1)
        item.session.shouldfail = "the GPU was lost; with -n, a new process would go on"
    return result


@pytest.fixture(scope="session", autouse=True)
def private_cache(request, tmp_path_factory):
    """Compiled kernels are shared by the whole run and by later ones; tuned profiles are not.

    They are kept in CUTFUSE_CACHE_DIR if that is set, and otherwise in the checkout.
    """
    shared = os.environ.get("CUTFUSE_CACHE_DIR") or request.config.rootpath / ".cache"
    kernels = os.path.abspath(os.path.join(shared, "kernels"))
    os.makedirs(kernels, exist_ok=True)
    folder = tmp_path_factory.mktemp("cache")
    (folder / "kernels").symlink_to(kernels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUTFUSE_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture
def device(request):
    """Runs fused functions as compiled kernels. See `support.devices`."""
    marker = request.node.get_closest_marker("device")
    with devices.open_device(**(marker.kwargs if marker else {})) as opened:
        yield opened
