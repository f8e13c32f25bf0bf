import os
import sys

if __name__ == "__main__":
    # `python -m` puts the user's folder first, where a file such as click.py would stand in for a module of ours.
    if sys.path and sys.path[0] == os.getcwd() != os.path.dirname(os.path.dirname(os.path.abspath(__file__))):
        del sys.path[0]

    from dgprecompile.cli import main

    main()
