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

  # The route that the README recommends on a Mac.
  jax-mps:
    needs: build
    if: ${{ !cancelled() }}
    runs-on: macos-26
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - uses: actions/download-artifact@v4
        with:
          name: wheels-macos-15
          path: dist
      - name: Install the wheel and the plugin, and remove the sources that would shadow them
        run: |
          wheels=(dist/*-cp313-*.whl)
          python -m pip install "${wheels[0]}[test]" jax-mps
          rm -r jaxmps
      # JAX would otherwise use the CPU if the plugin could not start, and every step would pass.
      - name: Require the plugin's device
        run: python -c 'import jax; assert jax.default_backend() == "mps", jax.devices()'
      - name: Report
        run: |
          python -m jaxmps --batch 4 | tee -a "$GITHUB_STEP_SUMMARY"
          python -m jaxmps --batch 4 --steps | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Run the examples
        if: ${{ !cancelled() }}
        run: |
          python examples/train_digits.py --epochs 4
          python examples/accelerate_model.py
          python examples/mps_graph.py --epochs 2
          python examples/gradient_check.py
          python examples/custom_kernel.py
          python examples/segmentation.py --steps 20
          python examples/style_transfer.py --steps 20
      - name: Test
        if: ${{ !cancelled() }}
        run: python -m pytest tests/apple/test_plugin_device.py
