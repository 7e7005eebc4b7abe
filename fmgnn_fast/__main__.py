"""`python -m fmgnn_fast`."""

from fmgnn_fast.app.cli import main

main()
