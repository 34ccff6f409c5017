# Every target sets up what it needs in .venv. Only Python and a C++ compiler must be there already,
# except where a target says otherwise.

PYTHON ?= python3
BIN := .venv/bin
# Two test processes share the cores, so their idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest
CXX_FILES = $(shell find csrc fasterattn/_bench tests -name '*.h' -o -name '*.cpp' -o -name '*.c')
# The numerics tests, on a build of the kernels that runs in another process. These targets may run
# side by side, so they keep out of pytest's cache.
REMOTE := $(PYTEST) -q -p no:cacheprovider -p native.remote tests/numerics
BENCH := PYTHONPATH=$(CURDIR)/build/peers $(BIN)/python -m pytest -q benchmarks/test_cpu.py
BEST_MKL := LD_PRELOAD=$(CURDIR)/build/mkl_vendor.so
SIMULATOR := tests/simulator/_machine.so
SIMULATE := $(PYTEST) -q --numprocesses 2 --dist worksteal -p simulator.plugin \
  --chips sm_80,sm_89,sm_90
FUZZ_CASES ?= 5000
FUZZ_SEED ?= 1
# Under --jobs, ninja would look for a job server that Python does not pass on to it.
unexport MAKEFLAGS
# Containers often set this. Every process that a test starts would then compile torch afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build demo test test-slow test-quick compile lint format bench bench-avx2 bench-mkl bench-host
.PHONY: simulate simulate-wide fuzz sanitize emulate clang wheel packages clean

# Most of these packages' modules are never imported, so Python compiles each on first use.
.venv/installed: requirements-dev.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --requirement requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable .
	touch $@

build: .venv/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

demo: build
	$(BIN)/fasterattn bench --quick

test: build
	$(PYTEST) -q --numprocesses 2 --dist worksteal -m "not slow and not compiler" $(ARGS)

test-slow: build
	$(PYTEST) -q --numprocesses 2 --dist worksteal -m "slow and not compiler" $(ARGS)

test-quick: build
	$(PYTEST) -q --numprocesses 2 --dist worksteal @tests/quick.txt $(ARGS)

# The Triton kernels, for every listed architecture. It needs no GPU.
compile: build
	$(PYTEST) -q --numprocesses 2 --dist worksteal -m compiler tests/gpu $(ARGS)

# The compiled Triton kernels, on simulated chips. Nearly all the time goes on compiling them.
simulate: build $(SIMULATOR)
	$(SIMULATE) --least-kernels 40 @tests/simulated.txt $(ARGS)

simulate-wide: build $(SIMULATOR)
	$(SIMULATE) --deal tests/simulator tests/numerics tests/gpu $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
	$(BIN)/mypy setup.py csrc/build_plan.py
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

# It runs where it is built, and its matrix unit is slow without this machine's widest vectors.
$(SIMULATOR): $(wildcard tests/simulator/csrc/*) .venv/installed
	$(CXX) -std=c++20 -O3 -march=native -ffp-contract=off -fno-trapping-math -Wall -Werror \
	  -shared -fPIC -fvisibility=hidden $$($(BIN)/python -m pybind11 --includes) \
	  tests/simulator/csrc/binding.cpp -o $@

# Each optional peer is left out where it has no build.
build/peers: .venv/installed
	mkdir -p $@
	for peer in openvino deprecated wrapt "zentorch==2.13.*"; do \
	  $(BIN)/python -m pip install --quiet --no-deps --upgrade --target $@ "$$peer" \
	    || echo "going on without $$peer"; \
	done
	touch $@

build/mkl_vendor.so: fasterattn/_bench/harness/mkl_vendor.cpp
	mkdir -p build
	$(CXX) -shared -fPIC $< -o $@

# core has torch as installed, and every other suite has its MKL at its best.
bench: build build/peers build/mkl_vendor.so
	$(BENCH) -k core- --results build/cpu-core.json $(ARGS)
	$(BEST_MKL) $(BENCH) -k "not core- and not avx2-" --results build/cpu.json $(ARGS)
	$(BEST_MKL) $(BIN)/fasterattn bench --json > build/cpu-models.json \
	  $(foreach kind,models precision-models unpadded-models cache-models,--suite $(kind))

# torch, MKL and oneDNN each have their own switch.
bench-avx2: build build/mkl_vendor.so
	FASTERATTN_ISA=avx2 ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2 ONEDNN_MAX_CPU_ISA=AVX2 \
	  $(BEST_MKL) $(BENCH) -k avx2- --results build/cpu-avx2.json $(ARGS)

bench-mkl: build build/peers build/mkl_vendor.so
	$(BEST_MKL) $(BENCH) -k mkl- --results build/cpu-mkl.json $(ARGS)

bench-host: build
	$(BIN)/python benchmarks/gpu/host_time.py

# FUZZ_CASES for each instruction set, and a fifth as many in Triton's interpreter.
fuzz: build
	FUZZ_CASES=$(FUZZ_CASES) FUZZ_SEED=$(FUZZ_SEED) $(PYTEST) -q tests/numerics/test_properties.py $(ARGS)

sanitize: build
	CXXFLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" \
	  $(BIN)/python tests/native/build_server.py build/sanitize
	$(REMOTE) -k "not triton" --exitfirst --server build/sanitize/server
	CXXFLAGS="-O1 -g1 -fsanitize=thread" \
	  $(PYTEST) -q -p no:cacheprovider tests/native/test_thread_pool.py -k "test_scenario and not forks"

# On x86-64 Linux; needs g++-aarch64-linux-gnu and qemu-user.
emulate: build
	CXX=aarch64-linux-gnu-g++ CXXFLAGS=-Werror $(BIN)/python tests/native/build_server.py build/neon
	$(REMOTE) -k neon --expect neon,portable \
	  --server "qemu-aarch64 -L /usr/aarch64-linux-gnu build/neon/server"
	CXXFLAGS=-Werror $(BIN)/python tests/native/build_server.py build/x86
	$(REMOTE) -k "avx2 and (dtype or together)" --expect avx2,portable \
	  --server "qemu-x86_64 -cpu max,-avx512f build/x86/server"
	$(REMOTE) -k "portable and (dtype or together)" --expect portable \
	  --server "qemu-x86_64 -cpu Nehalem build/x86/server"

# Needs clang. Without its OpenMP runtime, the build takes the kernels' own thread pool.
clang: build
	CXX=clang++ CXXFLAGS=-Werror $(BIN)/python tests/native/build_server.py build/clang
	$(REMOTE) -k "not triton" --server build/clang/server

# On Linux, for $(PYTHON), in environments of its own.
wheel:
	scripts/wheel $(PYTHON) dist

packages: .venv/installed
	rm -rf build/packages
	CXXFLAGS=-Werror scripts/wheel $(BIN)/python build/packages
	tests/installation/check_git_url.sh $(BIN)/python build/packages/*.whl

clean:
	rm -rf build dist fasterattn/*.so $(SIMULATOR)
