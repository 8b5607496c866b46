# Each job calls a script that runs the same way on a developer's machine. None has a GPU: ci/gpu is run by hand.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  wheels:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pipx run cibuildwheel --output-dir dist
      - run: ci/oldest dist/*-cp312-*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/*.whl
