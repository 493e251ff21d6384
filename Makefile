# Short names for the CMake presets. Flags for a program go in ARGS: make mnist ARGS=--download

JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
INSTALL := sh scripts/install-system-packages
PACKAGES := g++ cmake ca-certificates zlib1g-dev libstb-dev libcurl4-openssl-dev libssl-dev
PACKAGES += libsentencepiece-dev libutf8proc-dev libcsv-dev
PACKAGES += libjpeg-dev libwebp-dev libtiff-dev libheif-dev
# With no client for conda-forge, Debian's own versions of these are new enough.
PACKAGES += $(if $(shell command -v micromamba),,libeigen3-dev nlohmann-json3-dev libcli11-dev)
MPI := libopenmpi-dev openmpi-bin
BUILD := cmake --build build --parallel $(JOBS)
MAKEFLAGS += --no-print-directory

# Python is for the linters and the peers; the library needs none.
LINTERS := .deps/python-linters
PEERS := .deps/python-peers
CPP_FILES = $(shell git ls-files --cached --others --exclude-standard '*.[ch]' '*.[ch]pp' '*.cu' '*.cuh')

.NOTPARALLEL:
.PHONY: all configure mnist from-scratch test test-full test-neon test-peers lint format clean
.PHONY: dispatch-build test-dispatch test-avx2 test-baseline
.PHONY: test-headers package test-package mpi fuzz bench-extras kernel-resources gpu-deps gpu-check

all: configure
	$(BUILD)

configure:
	@$(INSTALL) $(PACKAGES)
	@test -f build/Makefile -o -f build/build.ninja || cmake --preset release

mnist: configure
	$(BUILD) --target mnist_train
	build/examples/mnist_train $(ARGS)

# The programs with --distributed.
mpi: configure
	@$(INSTALL) $(MPI)
	cmake --preset release
	$(BUILD)

package: configure
	cmake --preset package
	cmake --build build/package --parallel $(JOBS) --target package

from-scratch: configure
	$(BUILD) --target vit_from_scratch
	build/examples/vit_from_scratch $(ARGS)

test: configure
	@$(INSTALL) python3 pkg-config $(MPI) libopencv-core-dev $(if $(shell command -v nvcc),libboost-context-dev)
	cmake --preset release -D VIT_BUILD_TESTS=ON
	$(BUILD)
	ctest --test-dir build --parallel $(JOBS) --output-on-failure

# The tests under another preset: test-asan, test-tsan, test-clang, test-libcxx, test-mingw.
NEEDS_clang := clang
NEEDS_libcxx := clang-19 libc++-19-dev libc++abi-19-dev catch2
NEEDS_mingw := g++-mingw-w64-x86-64-posix libz-mingw-w64-dev wine wine64 catch2
test-%: configure
	@$(INSTALL) python3 $(MPI) $(NEEDS_$*)
	cmake --preset $*
	cmake --build build/$* --parallel $(JOBS)
	ctest --test-dir build/$* --parallel $(JOBS) --output-on-failure

# One build for every x86 instruction set. test-dispatch runs the ops' tests under each of them, and
# test-avx2 and test-baseline all other tests under one.
dispatch-build: configure
	@$(INSTALL) python3 $(MPI)
	cmake --preset dispatch
	cmake --build build/dispatch --parallel $(JOBS)

test-dispatch: dispatch-build
	ctest --test-dir build/dispatch --parallel $(JOBS) --output-on-failure --no-tests=error -L dispatch

test-avx2 test-baseline: test-%: dispatch-build
	VIT_CPU=$* ctest --test-dir build/dispatch --parallel $(JOBS) --output-on-failure -LE dispatch

# The ops' and layers' tests for 64-bit Arm, under qemu.
test-neon: configure
	@$(INSTALL) g++-aarch64-linux-gnu qemu-user catch2
	cmake -B build/neon --toolchain $(CURDIR)/cmake/aarch64.cmake -S tests/neon -D VIT_DEPS_DIR=$(CURDIR)/.deps
	cmake --build build/neon --parallel $(JOBS)
	qemu-aarch64 build/neon/neon_tests
	VIT_TEST_PRECISION=bf16 qemu-aarch64 build/neon/neon_tests 'attention matches the reference'
	qemu-aarch64 -cpu cortex-a72 build/neon/neon_tests 'the ops are*' | grep -q "needs Arm's dot product"
	qemu-aarch64 -cpu cortex-a72 build/neon/plain_neon_tests

# A short seeded run of each parser's fuzzer; ARGS='--seconds 600' gives each ten minutes.
fuzz: configure
	@$(INSTALL) python3 clang libclang-rt-dev
	cmake --preset fuzz
	cmake --build build/fuzz --parallel $(JOBS)
	python3 scripts/fuzz.py $(ARGS)

test-package: all package
	@$(INSTALL) python3 git qemu-user
	VIT_BUILD_DIR=build python3 -B tests/programs/test_package.py -v

test-headers: mpi
	@$(INSTALL) python3
	python3 scripts/check_headers.py

test-peers: all $(PEERS)/.complete
	VIT_BUILD_DIR=build $(PEERS)/bin/python tests/programs/beside_python.py -v
	cmake --preset release -D VIT_BUILD_TESTS=ON
	$(BUILD) --target tokenize_program
	VIT_BUILD_DIR=build $(PEERS)/bin/python tests/programs/tokenizers_beside_python.py -v

test-full: test test-asan test-tsan test-dispatch test-avx2 test-baseline test-clang test-neon test-peers
	$(MAKE) fuzz test-package test-headers test-libcxx test-mingw
	$(MAKE) kernel-resources TARGETS='75 80 89 90'

# Fails if a kernel spills registers.
TARGETS ?= 90
kernel-resources:
	$(if $(shell command -v nvcc),python3 scripts/kernel_resources.py $(TARGETS),@echo 'SKIPPED: no nvcc')

# Completes .deps/ for gpu-check, with the two packages that otherwise come from the system.
gpu-deps: configure
	cmake --preset gpu
	mkdir -p .deps/debian && cd .deps/debian && apt-get download libstb-dev zlib1g-dev \
	  && for package in *.deb; do dpkg --extract $$package . && rm $$package; done

# Installs nothing: a machine with a GPU may have no network.
gpu-check:
	python3 scripts/gpu_check.py $(ARGS)

lint: configure $(LINTERS)/.complete
	@$(INSTALL) git clang-format clang-tidy $(MPI)
	@clang-format --dry-run --Werror $(CPP_FILES)
	$(LINTERS)/bin/ruff check
	$(LINTERS)/bin/ruff format --check
	$(LINTERS)/bin/mypy
	cmake --preset release -D VIT_BUILD_TESTS=ON
	@for file in $(filter %.cpp,$(CPP_FILES)); do grep -q "/$$file" build/compile_commands.json && echo $$file; done \
	  | xargs -n 1 -P $(JOBS) clang-tidy -p build --quiet
	clang-tidy --quiet $(filter %.c %.h,$(CPP_FILES)) -- -x c -std=c99 -Wall -Wextra -Wpedantic -I bindings/c

format: $(LINTERS)/.complete
	@$(INSTALL) git clang-format
	@clang-format -i $(CPP_FILES)
	$(LINTERS)/bin/ruff format

# Beside the peers: bench-models, bench-precision, bench-mnist, bench-images, bench-decode,
# bench-search, bench-ranks; and bench-patches.
bench-%: all $(PEERS)/.complete
	@$(INSTALL) time
	$(PEERS)/bin/python bench/peers/$*.py $(ARGS)

bench-ranks: mpi
bench-binding bench-models bench-patches bench-precision: bench-extras
bench-extras: configure
	@$(INSTALL) python3-dev dataset-fashion-mnist
	cmake --preset package
	cmake --build build/package --parallel $(JOBS) --target model_bench latency_bench only_avx2 vit_c

.deps/python-%/.complete: scripts/requirements-%.txt
	@python3 -c 'import ensurepip' 2>/dev/null || $(INSTALL) python3 python3-venv
	python3 -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

clean:
	rm -rf build

# The Python wheel, built in build/wheel/dist and installed in build/wheel/site. Flags for pip go in
# WHEEL_FLAGS: make wheel WHEEL_FLAGS='-C cmake.define.VIT_CUDA=ON'
WHEEL_ENV := .deps/python-wheel
WHEEL_DIR := $(CURDIR)/build/wheel
PYTHON_INCLUDE = $(shell $(WHEEL_ENV)/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
.PHONY: wheel wheel-deps test-wheel test-wheel-peers lint-wheel

wheel-deps: $(WHEEL_ENV)/.complete
	@test -f "$(PYTHON_INCLUDE)/Python.h" || $(INSTALL) python3-dev

wheel: wheel-deps
	@$(INSTALL) $(PACKAGES)
	rm -rf "$(WHEEL_DIR)/dist" "$(WHEEL_DIR)/site" "$(WHEEL_DIR)/cmake/CMakeCache.txt"
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(WHEEL_ENV)/bin/pip wheel . --quiet --no-deps --no-build-isolation \
	  --wheel-dir "$(WHEEL_DIR)/dist" --config-settings build-dir="$(WHEEL_DIR)/cmake" \
	  --config-settings cmake.define.VIT_DEPS_DIR="$(CURDIR)/.deps" $(WHEEL_FLAGS)
	$(WHEEL_ENV)/bin/pip install --quiet --no-deps --target "$(WHEEL_DIR)/site" "$(WHEEL_DIR)"/dist/*.whl

# From the root folder, so that nothing in the checkout can stand in for the wheel.
WHEEL_TESTS = -B "$(CURDIR)/bindings/python/tests/test_wheel.py" -v
test-wheel: wheel
	cd / && PYTHONPATH="$(WHEEL_DIR)/site" "$(CURDIR)/$(WHEEL_ENV)/bin/python" $(WHEEL_TESTS)

test-wheel-peers: wheel $(PEERS)/.complete
	cd / && PYTHONPATH="$(WHEEL_DIR)/site" "$(CURDIR)/$(PEERS)/bin/python" $(WHEEL_TESTS) -k torch

lint-wheel: wheel-deps
	@$(INSTALL) clang-tidy
	clang-tidy --quiet bindings/python/core.cpp -- -std=c++20 -Wall -Wextra -Wshadow -DVIT_COMPILED -Iinclude \
	  -isystem "$(PYTHON_INCLUDE)" -isystem "$$($(WHEEL_ENV)/bin/python -m nanobind --include_dir)"

lint: lint-wheel
test-peers: test-wheel-peers
test-full: test-wheel
bench-binding: wheel
