# Each target makes the virtual environment it needs, and rebuilds when native code has changed.
PYTHON ?= python3
# What the tests install: the checkout, or a wheel that was built from it.
WHEEL ?=

# A variable, because $(if) would split at the comma.
EXTRAS := [test,lint]
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard jaxmps/_msl/*.py) $(shell find native -type f)
NATIVE_FILES := $(shell find native tests -type f \( -name '*.h' -o -name '*.cc' -o -name '*.metal' \))

.PHONY: example test lint check-apple sanitize benchmark clean

example: .venv-example/ready
	.venv-example/bin/python examples/train_digits.py

test: .venv-test/ready
	.venv-test/bin/python -m pytest -q -n auto $(ARGS)

check-apple: .venv-test/ready
	tests/apple/check.sh .venv-test/bin/python $(ARGS)

benchmark: .venv-test/ready
	.venv-test/bin/python -m benchmarks $(ARGS)

lint: .venv-test/ready
	.venv-test/bin/ruff check . .ci
	.venv-test/bin/ruff format --check . .ci
	.venv-test/bin/mypy
	.venv-test/bin/clang-format --dry-run --Werror $(NATIVE_FILES)

# The interpreter is not instrumented, so the sanitizer's library is loaded ahead of it.
sanitize: .venv-sanitize/ready
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 .venv-sanitize/bin/python -m pytest -q -n auto $(ARGS)

clean:
	rm -rf .venv-* build

.venv-example/ready: INSTALL = --editable . optax scikit-learn tqdm
.venv-test/ready: INSTALL = $(if $(WHEEL),"$(WHEEL)$(EXTRAS)",--editable ".$(EXTRAS)")
.venv-sanitize/ready: INSTALL = --editable ".[test]" -Ccmake.define.JAXMPS_SANITIZE=ON

.venv-%/ready: $(BUILD_INPUTS) $(WHEEL)
	$(PYTHON) -m venv $(@D)
	$(if $(WHEEL),$(@D)/bin/python -m pip uninstall --quiet --yes jaxmps)
	$(@D)/bin/python -m pip install --quiet $(INSTALL)
	touch $@
