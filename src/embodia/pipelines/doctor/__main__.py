"""Runs one probe, and writes its outcome to a file."""

import sys
from pathlib import Path

from embodia.pipelines.doctor.probes import outcome
from embodia.platform.files import write_json

write_json(Path(sys.argv[2]), outcome(sys.argv[1]))
