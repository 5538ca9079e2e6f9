import sys

from emu_gen.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
