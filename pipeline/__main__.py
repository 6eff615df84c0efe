"""``python -m brainbraid.pipeline``: the command line, in whichever Python a job was sent from."""

import sys

from brainbraid.pipeline.cli import main

if __name__ == "__main__":
    sys.exit(main())
