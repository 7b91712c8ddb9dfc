# Each target sets up what it needs in .venv, and builds in place. See docs/guide/building.md.
PYTHON ?= python3
VENV ?= .venv
# The demo and the benchmark need only the kernels of the GPUs that are here.
DLOPS_TARGETS ?= $(if $(filter-out demo bench,$(or $(MAKECMDGOALS),build)),all,native)
DLOPS_WERROR ?= OFF
# Shared by the build in place and the wheel's.
DLOPS_BUILD_CACHE ?= $(CURDIR)/build/kernels/cache

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export DLOPS_TARGETS DLOPS_BUILD_CACHE
C_FILES = $(shell find bindings engine examples src_cpu src_hip tests -path tests/released -prune -o \
                       \( -name '*.h' -o -name '*.c' -o -name '*.cpp' \) -print)
# The workers fill the cores, and the idle threads of torch and NumPy would spin on them.
PYTEST = OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 \
         $(BIN)/python -m pytest -q -rs -n auto --maxprocesses=8
ASAN_TESTS = kernels/test_every_instance c_abi/test_c_abi engine/test_checks cpu/test_cpu \
             engine/test_tuning
COMMA := ,

.PHONY: build build-asan build-tsan demo test test-asan test-tsan matrix bench lint format wheel \
        wheel-windows clean
.NOTPARALLEL:

build: $(VENV)/has-build
	$(if $(filter all,$(DLOPS_TARGETS)),@echo "Building for every GPU. DLOPS_TARGETS=native is quicker.")
	$(BIN)/cmake -S . -B build -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python \
	  -DDLOPS_IN_PLACE=ON -DDLOPS_TARGETS="$(DLOPS_TARGETS)" -DDLOPS_WERROR=$(DLOPS_WERROR)
	$(BIN)/cmake --build build

demo: $(VENV)/has-demo build
	$(BIN)/dlops demo $(ARGS)

test: $(VENV)/has-test build
	$(PYTEST) $(ARGS)

# Builds and installs libdlops alone, in build/$(1), with the sanitizers $(2) and the targets $(3).
define sanitized
	$(BIN)/cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python \
	  -DDLOPS_PYTHON=OFF -DDLOPS_SANITIZE=$(2) -DDLOPS_TARGETS="$(3)" -DCMAKE_INSTALL_LIBDIR=lib
	$(BIN)/cmake --build build/$(1)
	$(BIN)/cmake --install build/$(1) --prefix build/$(1)/prefix > /dev/null
endef

build-asan: $(VENV)/has-build
	$(call sanitized,asan,address$(COMMA)undefined,$(DLOPS_TARGETS))

build-tsan: $(VENV)/has-build
	$(call sanitized,tsan,thread,none)

# Python is not built with the sanitizer, so its runtime must come first, and leaks are no news.
# The preloaded libdlops takes the place of the package's.
test-asan: $(VENV)/has-test build build-asan
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so) \
	  $(CURDIR)/build/asan/prefix/lib/libdlops.so" ASAN_OPTIONS=detect_leaks=0 \
	  DLOPS_TEST_PREFIX=build/asan/prefix DLOPS_TEST_SANITIZE=address,undefined \
	  $(PYTEST) --capture=sys $(ASAN_TESTS:%=tests/%.py) $(ARGS)

test-tsan: $(VENV)/has-test build build-tsan
	DLOPS_TEST_PREFIX=build/tsan/prefix DLOPS_TEST_SANITIZE=thread \
	  $(PYTEST) tests/c_abi/test_c_abi.py -k "eight_threads or lent_pool or sanitizer" $(ARGS)

# ARGS may name devices, such as cuda:0. CuPy, or JAX for a GPU, is used if you install it.
matrix: $(VENV)/has-test build
	$(BIN)/python tests/helpers/matrix.py $(ARGS)

bench: $(VENV)/has-bench build
	$(BIN)/dlops bench $(ARGS)

# mypy reads the frameworks' own annotations, so it needs the tests' packages.
lint: $(VENV)/has-lint $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)

format: $(VENV)/has-lint
	$(BIN)/ruff check --fix --quiet --exit-zero .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(C_FILES)

# auditwheel gives the platform tag.
wheel: $(VENV)/has-build $(VENV)/has-wheel
	rm -rf build/wheel dist/*linux*.whl dist/*.tar.gz
	$(BIN)/python -m build --no-isolation --sdist --wheel --outdir build/wheel \
	  -Ccmake.define.DLOPS_WERROR=$(DLOPS_WERROR)
	$(BIN)/auditwheel repair --wheel-dir dist build/wheel/*.whl
	mv build/wheel/*.tar.gz dist

# The Windows Python gives the build its headers, and later runs the wheel under wine.
WINDOWS = $(CURDIR)/build/windows
wheel-windows: $(VENV)/has-build $(VENV)/has-wheel | $(WINDOWS)/python
	$(BIN)/python -m build --no-isolation --wheel --outdir dist -Cwheel.tags=cp311-abi3-win_amd64 \
	  -Cbuild-dir=$(WINDOWS)/cmake -Ccmake.toolchain-file=cmake/windows.cmake -Cinstall.strip=false \
	  -Ccmake.define.DLOPS_WINDOWS_PYTHON=$(WINDOWS)/python -Ccmake.define.DLOPS_WERROR=$(DLOPS_WERROR)

$(WINDOWS)/python:
	micromamba create --yes --quiet --prefix $@ --platform win-64 --channel conda-forge python=3.11

clean:
	rm -rf build dist dlops/include dlops/lib dlops/*.so

# The checkout is importable in the environment, and `dlops` is a command there.
$(BIN)/dlops:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	  "dlops needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	printf '#!/bin/sh\nexec "%s" -P -m dlops "$$@"\n' "$(BIN)/python" > $@
	chmod +x $@

install = $(BIN)/python cmake/requirements.py $(1) > $@.txt && \
          $(BIN)/python -m pip install --quiet --disable-pip-version-check $(2) -r $@.txt

$(VENV)/has-%: pyproject.toml | $(BIN)/dlops
	$(BIN)/python cmake/register_checkout.py
	$(call install,$*)
	touch $@

$(VENV)/has-test: pyproject.toml | $(BIN)/dlops
	$(call install,test bench demo bfloat16)
	$(call install,test-no-deps,--no-deps)
	touch $@
