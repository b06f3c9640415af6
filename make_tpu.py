"""The same as `mesh-dalle tpu`."""

import sys

from mesh_dalle.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["tpu", *sys.argv[1:]]))
