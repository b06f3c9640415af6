import sys

from mesh_dalle.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
