name: Wheel
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: make wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
          if-no-files-found: error
  # An image with no compiler, and an older glibc than the builder's.
  install:
    needs: build
    runs-on: ubuntu-24.04
    container: python:3.11-slim-bookworm
    timeout-minutes: 15
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: wheel
      - run: pip install "$(echo ./*.whl)[cpu]"
      - run: trt-plugins doctor
