# Builds and checks the wheels. Their settings are under [tool.cibuildwheel] in pyproject.toml.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    steps:
      # fmgnn_fast/kernels is a link, which Git for Windows would check out as a text file.
      - run: git config --global core.symlinks true
      - uses: actions/checkout@v4
      - run: pipx run "cibuildwheel~=3.0" --output-dir wheelhouse
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
