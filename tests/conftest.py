import os
from functools import partial

import pytest

from tests import parts, support
from tests.s3 import s3, s3_path  # noqa: F401

SECONDS_FOR_A_SLOW_TEST = 1500  # pyproject.toml has the limit of the others
# These start first, or one of the two processes would be left to finish them alone.
LONGEST_FILES = ("test_real_stack.py", "test_levers.py", "test_first_run.py", "test_view.py")


def pytest_addoption(parser):
    parser.addoption("--part", choices=list(parts.PARTS), help="Run only this part of the slow tests.")


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)
    for item in items:
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.timeout(SECONDS_FOR_A_SLOW_TEST))
    if wanted := config.getoption("part"):
        config.hook.pytest_deselected(items=[item for item in items if parts.part_of(item) != wanted])
        items[:] = [item for item in items if parts.part_of(item) == wanted]


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """No test touches the user's store, caches or cluster."""
    os.environ.update(EMBODIA_HOME=str(tmp_path_factory.mktemp("home")), GLOO_SOCKET_IFNAME="lo")
    for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
        os.environ.pop(name, None)


def pytest_runtest_teardown():
    """Under root, SVT-AV1's encoder leaves its caller at real-time priority, which starves all else."""
    if hasattr(os, "sched_getscheduler") and os.sched_getscheduler(0) == os.SCHED_FIFO:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.accelerator.is_available():
            pytest.skip("there is no accelerator")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A diffusers folder for each backbone."""
    return {name: support.write_model(tmp_path_factory.mktemp(name), name) for name in support.BACKBONES}


@pytest.fixture(scope="session")
def droid(tmp_path_factory):
    from tests import robots

    return robots.make_dataset(tmp_path_factory.mktemp("data") / "droid", robots.DROID, 4, 24, (54, 96))


@pytest.fixture(scope="session")
def libero(tmp_path_factory):
    from tests import robots

    return robots.make_dataset(tmp_path_factory.mktemp("data") / "libero", robots.LIBERO, 4, 24, (48, 48))


@pytest.fixture(scope="session")
def one_rank():
    import torch.distributed as dist

    from embodia.platform import devices

    backend = dist.get_default_backend_for_device(devices.current())
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def trained(one_rank, models, droid, tmp_path_factory):
    """A run of four steps, with a checkpoint after every two."""
    run = tmp_path_factory.mktemp("trained")
    support.train(support.job(run, models["qwen"], [droid], steps=4, save_every=2))
    return run


@pytest.fixture
def traced_only(monkeypatch):
    """The graphs are counted and run, without the time that their kernels take to build."""
    import torch

    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    return torch._dynamo.utils.counters["stats"]
