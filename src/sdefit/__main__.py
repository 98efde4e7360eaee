"""`python -m sdefit`."""

import sys

from sdefit.cli import main

if __name__ == "__main__":
    sys.exit(main())
