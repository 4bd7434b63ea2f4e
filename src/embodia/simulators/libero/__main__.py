"""`python -m embodia.simulators.libero` downloads LIBERO's assets, unless they are here."""

import sys

from embodia.errors import InputError
from embodia.simulators.libero import installation

if __name__ == "__main__":
    try:
        print(f"LIBERO's assets are in {installation.fetch_assets()}.")
    except InputError as error:
        sys.exit(str(error))
