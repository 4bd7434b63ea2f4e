"""This module splits the slow tests into the parts that `make test-PART` runs, each within 30 minutes."""

_REAL_STACK = "tests/cli/test_real_stack.py::"

# A slow test belongs to the first part that has the start of its id.
PARTS = {
    "compression": [f"{_REAL_STACK}test_the_demo_keeps_its_score"],
    "demo": [
        f"{_REAL_STACK}{test}" for test in ("test_the_demo_", "test_act_", "test_diffusion_", "test_rdt_")
    ],
    "pick": ["tests/cli/test_pick.py"],
    "stack": [_REAL_STACK],
    "nodes": ["tests/cli/test_two_nodes.py"],
    "reinforce": ["tests/on_policy/"],
    "commands": ["tests/cli/", "tests/examples/", "tests/test_api.py"],
    "docs": ["tests/test_docs.py"],
    "tutorial": ["tests/test_tutorial.py"],
    "install": ["tests/test_installing.py", "tests/test_bootstrap.py"],
    "kit": ["tests/gpu_check/", "tests/test_true_size.py"],
    "pipelines": ["tests/pipeline/"],
    "libero": ["tests/simulators/libero/"],
    "gym": ["tests/simulators/gym/"],
    "isaaclab": ["tests/simulators/isaac_lab/"],
    "simulators": ["tests/simulators/"],
    "models": ["tests/training/", "tests/policies/", "tests/serving/"],
    "platform": ["tests/"],
}


def part_of(item):
    """Return the part that runs a test. The quick ones are `make test`."""
    if not item.get_closest_marker("slow"):
        return "quick"
    return next(name for name, starts in PARTS.items() if item.nodeid.startswith(tuple(starts)))
