#!/bin/sh
# This script runs the check from an unpacked kit. PYTHON names the Python that has torch.
set -eu
kit=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
python=${PYTHON:-python3}
if ! "$python" -c 'import platform, sys; sys.exit((sys.version_info[:2], platform.machine()) != ((3, 12), "x86_64"))'; then
  echo "The kit needs Python 3.12 on x86-64, and $python is not that. Set PYTHON to one that has torch." >&2
  exit 2
fi
# -P keeps a checkout in the current folder from taking the place of the kit's code.
PYTHONPATH="$kit:$kit/site${PYTHONPATH:+:$PYTHONPATH}" exec "$python" -P -m benchmarks.gpu_check "$@"
