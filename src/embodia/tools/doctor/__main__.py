"""Runs one probe, and writes its outcome to a file."""

import sys
from pathlib import Path

from embodia.platform.storage.files import write_json
from embodia.tools.doctor.probes import outcome

write_json(Path(sys.argv[2]), outcome(sys.argv[1]))
