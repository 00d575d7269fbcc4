"""`python -m tftrace`."""

import sys

from tftrace._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
