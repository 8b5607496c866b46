"""`python -m cuda.core`."""

import sys

from cuda.core._cli.commands import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
