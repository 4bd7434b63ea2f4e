"""The steps of the check, at their sizes for a GPU and for a CPU."""

from dataclasses import dataclass, field
from typing import Literal

from benchmarks.gpu_check import PACKAGES

PARTS = ("correctness", "timing")
# These tests take the paths of the GPU tests as far as a CPU can: compiled against eager, and the cache.
# They are picked from the files with GPU tests, so a rehearsal shows that all of those can be imported.
CPU_TESTS = (
    "test_compiled_blocks_share_one_graph_whatever_the_prompts",
    "test_cached_latents_spare_the_decoder_and_survive_damage",
    "test_latents_that_wait_for_a_slow_disk_are_few_and_on_the_host",
)
SIMULATOR_TESTS = "tests/simulators"
# Half of the benchmark's usual layers, because nine processes have to load them within the limit.
_GPU_TRAIN = ("train", "--layers=3", "--repeats=5")
_CPU_TRAIN = ("gpu_check.traced_train", "--layers=1", "--width=128", "--repeats=1", "--libero-batch=2")


@dataclass(frozen=True)
class Step:
    """A step is one Python command. Its `kind` says how its output is read."""

    name: str
    part: str
    arguments: tuple[str, ...]
    share: float = 1  # the most of its part's time that it may take, so that a hang leaves some to the others
    kind: Literal["tests", "benchmark"] = "benchmark"
    skip: str = ""  # the reason why it cannot run here
    bounds: dict = field(default_factory=dict)  # the least and the most that a ratio may be, by its name


def files_with_gpu_tests(root):
    """The files are named to pytest, because collecting the others would import Ray and MLflow."""
    marked = (path for path in root.glob("tests/**/test_*.py") if "pytest.mark.gpu" in path.read_text())
    return sorted(path.relative_to(root).as_posix() for path in marked)


def _tests(name, share, *selection, skip=""):
    # Other plugins on the machine could change the output, or fail to load.
    plugins = ("--disable-plugin-autoload", "-p", "pytest_timeout", "-p", "no:cacheprovider")
    flags = ("-v", "--tb=short", "--color=no", *plugins)
    return Step(name, "correctness", ("-m", "pytest", *flags, *selection), share, "tests", skip)


def _benchmark(name, part, share, module, *flags, **options):
    return Step(name, part, ("-m", f"benchmarks.{module}", *flags), share, **options)


def choose(root, parts, gpu, rehearsal):
    """The steps come in the order of their worth. A rehearsal leaves out those that only a GPU can run."""
    whole = not (root / PACKAGES).is_dir()  # a kit has no room for ManiSkill, Ray and MLflow
    size, train = ("--size", "edge" if gpu else "tiny"), _GPU_TRAIN if gpu else _CPU_TRAIN
    files = files_with_gpu_tests(root)
    skip = "" if gpu else "There is no GPU that torch can use. Give --cpu to rehearse the check without one."
    simulated = [file for file in files if file.startswith(SIMULATOR_TESTS)]
    others = [file for file in files if file not in simulated]
    # The plan is made for real models. Beside a tiny one, the small tensors that it ignores would count.
    planned = {"memory": (1, 1.25)} if gpu else {}
    on_a_cpu = ("-m", "not gpu and not slow", "-k", " or ".join(CPU_TESTS))
    steps = [
        not rehearsal and _tests("gpu-tests", 0.45, "-m", "gpu", *others, skip=skip),
        rehearsal and _tests("cpu-tests", 0.45, *on_a_cpu, *others),
        _benchmark("true-size", "correctness", 0.85, "true_size", *size, "--doctor", bounds=planned),
        whole and not rehearsal and _tests("simulator", 0.3, "-m", "gpu", *simulated, skip=skip),
        _benchmark("step-time", "timing", 0.45, "true_size", *size),
        _benchmark("libero", "timing", 0.4, *train, "--cases", "libero", "memory"),
        _benchmark("droid", "timing", 0.4, *train, "--cases", "droid"),
        _benchmark("inference", "timing", 0.4, *train, "--cases", "inference"),
        _benchmark("loader", "timing", 0.4, "loader", "--rounds", "1"),
        whole and _benchmark("startup", "timing", 0.4, "startup", "--rounds", "1"),
    ]
    return [step for step in steps if step and step.part in parts]
