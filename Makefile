PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: run bench bench-large bench-faults bench-kernels bench-quantization bench-replay test test-slow test-long test-kernels test-cerebras test-oldest test-lowest test-gpu test-locate test-operators test-sharding test-slurm hunt lint format

run: $(INSTALLED)
	$(BIN)/python -m runner device=mncore2 mode=train

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 -m 'not slow'

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 -m slow

test-long: $(INSTALLED) .venvs/liger-0.8.7
	$(BIN)/python -m pytest -n 2 --dist=load $(addprefix tests/long/test_,compilers.py manual.py launchers.py server.py wheel.py)

test-kernels: $(INSTALLED) .venvs/liger-0.8.0 .venvs/liger-0.8.7
	$(BIN)/python -m pytest -n 2 --dist=load tests/long/test_kernels.py

# These three build environments of about 5 GB each.
test-cerebras: $(INSTALLED) .venvs/cerebras
	$(BIN)/python -m pytest -n 2 --dist=load tests/long/test_cerebras.py

test-oldest: $(INSTALLED) .venvs/oldest
	$(BIN)/python -m pytest -n 2 --dist=load tests/long/test_oldest.py

test-lowest: $(INSTALLED) .venvs/lowest
	$(BIN)/python -m pytest -n 2 --dist=load tests/long/test_lowest.py

# In the GPU machine's own Python, which needs only torch, timm, transformers, safetensors and pytest.
test-gpu:
	$(PYTHON) -m pytest -ra --override-ini=addopts= --confcutdir=tests/gpu tests/gpu

test-locate: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist=load tests/long/test_locate_trials.py

test-sharding: $(INSTALLED)
	TEST_ALL_PLANS=1 $(BIN)/python -m pytest tests/parallel/test_llama.py

test-operators: $(INSTALLED)
	$(BIN)/python -m benchmarks.operators

# Installs Slurm from Debian's packages if it is missing. Needs root.
test-slurm: $(INSTALLED)
	TEST_SLURM=1 tests/long/with-slurm.sh $(BIN)/python -m pytest -k submitit_slurm tests/long/test_launchers.py

# Needs a quiet machine. ROWS names some of them, as in `make bench ROWS=inference`.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.peers $(ROWS)

# Needs a quiet machine with 24 GB of memory. OPTIONS='--root FOLDER' measures another checkout.
bench-large: $(INSTALLED)
	$(BIN)/python -m benchmarks.large qwen mode=infer $(OPTIONS)
	$(BIN)/python -m benchmarks.large qwen mode=train optimizer=adamw mode.steps=3 $(OPTIONS)
	$(BIN)/python -m benchmarks.large llama mode=infer $(OPTIONS)

# Takes an hour or more on two cores. OPTIONS chooses a part, as in OPTIONS='--formats bf16 --models bert_tiny'.
bench-faults: $(INSTALLED)
	$(BIN)/python -m benchmarks.faults $(OPTIONS)

bench-kernels: $(INSTALLED)
	$(BIN)/python -m benchmarks.kernels $(OPTIONS)

# Its second part needs a quiet machine.
bench-quantization: $(INSTALLED)
	$(BIN)/python -m benchmarks.quantization
	$(BIN)/python -m benchmarks.int8

# The releases that have the faults, or their fixes. torch's takes 7 GB.
REPLAYED := torch-2.10.0 onnxruntime-1.24.1 timm-1.0.28 torch_optimizer-0.0.1a9 \
	$(addprefix liger-,0.5.2 0.5.3 0.5.8 0.6.4 0.8.1 0.8.7)

bench-replay: $(INSTALLED) $(addprefix .venvs/,$(REPLAYED))
	$(BIN)/python -m benchmarks.replay $(OPTIONS)

# Takes from half an hour to many hours. OPTIONS='iree nn.*' chooses another device, and some operators or modules.
hunt: OPTIONS ?= openvino
hunt: $(INSTALLED)
	$(BIN)/python -m benchmarks.hunt $(OPTIONS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

.venvs/cerebras: WORKER_PYTHON ?= python3.11
.venvs/oldest: WORKER_PYTHON ?= python3.8
.venvs/%: tests/long/%.txt
	$(WORKER_PYTHON) -m venv $@ && $@/bin/python -m pip install --requirement $< || { rm -rf $@; exit 1; }
	touch $@

.venvs/liger-%: | $(INSTALLED)
	$(BIN)/python -m pip install --no-deps --target $@ liger-kernel==$* || { rm -rf $@; exit 1; }

.venvs/onnxruntime-1.24.1 .venvs/timm-1.0.28 .venvs/torch_optimizer-0.0.1a9: | $(INSTALLED)
	$(BIN)/python -m pip install --no-deps --target $@ $(subst -,==,$(@F)) || { rm -rf $@; exit 1; }

.venvs/torch-2.10.0: | $(INSTALLED)
	$(BIN)/python -m pip install --target $@ torch==2.10.0 torchvision==0.25.0 || { rm -rf $@; exit 1; }

.venvs/lowest: pyproject.toml
	$(PYTHON) -m venv --clear $@
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\([0-9.]*\).*/\1==\2/p' $< > $@/lowest.txt
	$@/bin/python -m pip install --constraint $@/lowest.txt --editable . || { rm -rf $@; exit 1; }
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
