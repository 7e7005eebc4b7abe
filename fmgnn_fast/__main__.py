"""The entry point of `fmgnn-fast`, and of `python -m fmgnn_fast`."""

import sys

from fmgnn_fast._dependencies import import_part


def main() -> None:
    try:
        cli = import_part("app.cli", "the command fmgnn-fast")
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}")
    cli.main()


if __name__ == "__main__":
    main()
