"""One suite, for the emulator or with `--gpu` for a GPU."""

import os

import pytest

from support import devices


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run kernels on the GPU, not the emulator")


def pytest_configure(config):
    config.addinivalue_line("markers", "device(**settings): `cf.emulate`'s settings for `device`")
    config.addinivalue_line("markers", "emulated: needs the emulator, so is skipped with --gpu")
    config.addinivalue_line("markers", "gpu: needs a real GPU, so is skipped without --gpu")
    devices.ON_GPU = config.getoption("--gpu")


def pytest_runtest_setup(item):
    if devices.ON_GPU and item.get_closest_marker("emulated"):
        pytest.skip("needs the emulator")
    if not devices.ON_GPU and item.get_closest_marker("gpu"):
        pytest.skip("needs --gpu")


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
