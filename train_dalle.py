"""The same as `mesh-dalle train-dalle`."""

import sys

from mesh_dalle.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train-dalle", *sys.argv[1:]]))
