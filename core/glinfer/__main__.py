"""`python -m glinfer`."""

import sys

from glinfer._cli import main

if __name__ == "__main__":
    sys.exit(main())
