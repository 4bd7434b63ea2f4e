"""This script runs the probe that its first argument names, and writes the outcome to the second."""

import sys
from pathlib import Path

from embodia.platform.storage.files import write_json
from embodia.tools.doctor.probes import outcome

name, outcome_file = sys.argv[1:]
write_json(Path(outcome_file), outcome(name))
