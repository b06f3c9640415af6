"""The same as `mesh-dalle train-vae`."""

import sys

from mesh_dalle.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train-vae", *sys.argv[1:]]))
