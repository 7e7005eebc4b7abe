"""`python -m fmgnn_fast`."""

from fmgnn_fast.cli import main

main()
