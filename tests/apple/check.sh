#!/bin/bash
# Runs every check of the Apple backends that works on Linux.
#
#   tests/apple/check.sh PYTHON [--full]
#
# PYTHON needs jaxmps with its `test` extra. --full adds the operations' whole suite, through the
# mocks of Metal and of jax-mps, and on the NEON build.
set -euo pipefail
python=$("${1:?usage: $0 PYTHON [--full]}" -c 'import sys; print(sys.executable)')
mode=${2:-}
if [[ -n $mode && $mode != --full ]]; then echo "unknown option $mode" >&2; exit 2; fi
cd "$(dirname "$0")/../.."
tools=$PWD/build/apple-tools

install_debian_packages() {
  local missing=() pair
  for pair in clang-19:clang-19 cmake:cmake make:make qemu-aarch64:qemu-user \
    aarch64-linux-gnu-g++:g++-aarch64-linux-gnu; do
    command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}")
  done
  ((${#missing[@]})) || return 0
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# Installs wheels into a folder of their own, which is renamed into place once it is complete.
install_wheels() {
  local folder=$tools/$1
  shift
  [[ -d $folder ]] && return
  rm -rf "$folder.partial"
  "$python" -m pip install --quiet --disable-pip-version-check --root-user-action=ignore \
    --no-compile --no-deps --target "$folder.partial" "$@"
  mv "$folder.partial" "$folder"
}

install_actionlint() {
  if command -v actionlint >/dev/null || [[ -x $tools/conda/bin/actionlint ]]; then return; fi
  micromamba create --quiet --yes --prefix "$tools/conda" --channel conda-forge actionlint
}

mkdir -p "$tools"
install_debian_packages &
debian=$!
install_wheels linux ziglang==0.17.1 nanobind macholib altgraph
# These wheels are only read, never run: they describe Apple's interfaces.
install_wheels macos --only-binary=:all: --python-version 3.13 --platform macosx_14_0_arm64 \
  mlx-metal==0.32.5 pyobjc-framework-Metal==13.1 pyobjc-framework-Cocoa==13.1
install_wheels plugin --only-binary=:all: --python-version 3.13 --platform macosx_14_0_arm64 \
  --ignore-requires-python jax-mps==0.11.1
install_actionlint
wait $debian

PATH=$PATH:$tools/conda/bin actionlint .github/workflows/*.yml

# One process compiles for arm64 while the other runs everything else.
pytest=("$python" -m pytest -q -p no:cacheprovider)
"${pytest[@]}" tests/apple/test_cross_compile.py tests/apple/test_neon.py >"$tools/arm64.log" 2>&1 &
arm64=$!
status=0
"${pytest[@]}" tests/apple --ignore tests/apple/test_cross_compile.py \
  --ignore tests/apple/test_neon.py || status=$?
wait $arm64 || status=$?
cat "$tools/arm64.log"

if [[ $mode == --full ]]; then
  operations=(tests/_ops/test_{norms,row_norms,losses,cross_entropy,head,arithmetic,depthwise,resizing}.py)
  for path in wrapped copied; do
    JAXMPS_TEST_MOCK_METAL=$path JAXMPS_TEST_BACKENDS=metal "${pytest[@]}" "${operations[@]}" ||
      status=$?
  done
  JAXMPS_TEST_MOCK_PLUGIN=1 JAXMPS_TEST_BACKENDS=mps "${pytest[@]}" tests/_ops \
    tests/_user_kernels/test_kernels.py -k "mps or test_accuracy" || status=$?
  JAXMPS_TEST_NEON=1 JAXMPS_TEST_BACKENDS=cpu "${pytest[@]}" "${operations[@]}" || status=$?
fi
exit $status
