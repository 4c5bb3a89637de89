name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint docs
        env:
          JAXMPS_WERROR: "ON"

  build:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install "cibuildwheel>=3,<4"
      - run: python -m cibuildwheel --output-dir dist
        env:
          CIBW_ARCHS: native
          CIBW_BUILD: cp311-* cp312-* cp313-* cp314-*
          CIBW_SKIP: "*-musllinux_*"
          # Version 3.1 of the shading language needs it.
          MACOSX_DEPLOYMENT_TARGET: "14.0"
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error

  test:
    needs: build
    # One platform's failure to build should not hide the results of the others.
    if: ${{ !cancelled() }}
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    env:
      MTL_DEBUG_LAYER: "1"
      MTL_SHADER_VALIDATION: "1"
      MTL_SHADER_VALIDATION_REPORT_TO_STDERR: "1"
      MTL_SHADER_VALIDATION_ABORT_ON_FAULT: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist
      - name: Install the wheel, and remove the sources that would shadow it
        env:
          VERSION: ${{ matrix.python }}
        run: |
          wheels=(dist/*-cp"${VERSION/./}"-*.whl)
          python -m pip install "${wheels[0]}[test]"
          rm -r jaxmps
      # Naming the backend makes a runner without Metal fail, where the tests would pass it over.
      - name: Report on Metal
        if: runner.os == 'macOS'
        shell: bash
        run: python -m jaxmps --backend metal --backend cpu | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Test
        if: ${{ !cancelled() }}
        run: python -m pytest
