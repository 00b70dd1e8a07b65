import sys

from replay_core.cli import main

if __name__ == "__main__":
    sys.exit(main())
