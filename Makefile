# Each target installs what it needs into one virtual environment, and rebuilds jaxmps when native
# code has changed. Apple's make is GNU Make 3.81, so use nothing newer.

# The interpreter; by default the environment's own, or else the first suitable one.
PYTHON ?=
# What is installed: the checkout, or a wheel that was built from it.
WHEEL ?=

VENV := $(if $(WHEEL),.venv-wheel,.venv-dev)
BIN := $(VENV)/bin
PYTHONS := python3 $(addprefix python3.,14 13 12 11 15) /opt/homebrew/bin/python3
# Prints the path of an interpreter that jaxlib has wheels for.
IF_SUITABLE := import os, platform, sys; assert sys.version_info >= (3, 11); \
	assert (platform.system(), platform.machine()) != ("Darwin", "x86_64"); \
	print(os.path.realpath(sys.executable))
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard jaxmps/_msl/*.py) $(shell find native -type f)
NATIVE_FILES := $(shell find native tests -type f \( -name '*.h' -o -name '*.cc' -o -name '*.metal' \))

.PHONY: example test test-all test-like-a-mac lint docs check-apple sanitize benchmark clean always

example: $(VENV)/has-example
	$(BIN)/python examples/train_digits.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto -m "not slow and not huge" $(ARGS)

test-all: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto $(ARGS)

test-like-a-mac: $(VENV)/has-test
	PYTHONPATH="$(CURDIR)/tests/apple/mac_like" $(BIN)/python -m pytest -q -n auto $(ARGS)

check-apple: $(VENV)/has-test
	tests/apple/check.sh $(BIN)/python $(ARGS)

benchmark: $(VENV)/has-test
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check . .ci
	$(BIN)/ruff format --check . .ci
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_FILES)

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build --strict

# The interpreter is not instrumented, so the sanitizer's library is loaded ahead of it.
sanitize: .venv-sanitize/has-jaxmps
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 .venv-sanitize/bin/python -m pytest -q -n auto $(ARGS)

clean:
	rm -rf .venv-* build

$(VENV)/has-jaxmps: INSTALL = $(if $(WHEEL),"$(WHEEL)",--editable .)
.venv-sanitize/has-jaxmps: INSTALL = --editable ".[test]" -Ccmake.define.JAXMPS_SANITIZE=ON
# Asked for by name, the jaxmps that is installed is kept, and only its extras are added.
$(VENV)/has-example: INSTALL = optax scikit-learn tqdm
$(VENV)/has-test: INSTALL = "jaxmps[test]"
$(VENV)/has-lint: INSTALL = "jaxmps[test,lint]"
$(VENV)/has-docs: INSTALL = "jaxmps[docs]"

$(VENV)/has-example $(VENV)/has-test $(VENV)/has-lint $(VENV)/has-docs: $(VENV)/has-jaxmps
	$(BIN)/python -m pip install --quiet $(INSTALL)
	@touch $@

$(VENV)/has-jaxmps .venv-sanitize/has-jaxmps: %/has-jaxmps: %/has-python $(BUILD_INPUTS) $(WHEEL)
	$(if $(WHEEL),$(@D)/bin/python -m pip uninstall --quiet --yes jaxmps)
	$(@D)/bin/python -m pip install --quiet $(INSTALL)
	@touch $@

# Starts the environment afresh if it is unfinished or has another interpreter.
$(VENV)/has-python .venv-sanitize/has-python: always
	@for name in $(or $(PYTHON),$(@D)/bin/python $(PYTHONS)); do \
		found=$$("$$name" -I -c '$(IF_SUITABLE)' 2>/dev/null) && break; \
	done; \
	if [ -z "$$found" ]; then \
		echo "jaxmps needs Python 3.11 or later, and on a Mac a build for Apple silicon;" \
			"the python3 that comes with macOS is too old. Tried: $(or $(PYTHON),$(PYTHONS))." \
			"Install one (brew install python, or python.org), or name it: make PYTHON=<path>" >&2; \
		exit 1; \
	fi; \
	if [ ! -e $@ ] || [ "$$found" != "$$($(@D)/bin/python -c '$(IF_SUITABLE)' 2>/dev/null)" ]; then \
		echo "Making $(@D) with $$found" && "$$found" -m venv --clear $(@D) && touch $@; \
	fi
