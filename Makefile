PYTHON ?= python3
LOOPS ?= 300
BIN := .venv/bin
LAUNCH := $(BIN)/accelerate launch --config_file accelerate_configs/cpu.yaml

.PHONY: demo test test-slow lint bench faults gpu-check

demo: .venv/installed
	rm -rf runs/demo
	$(LAUNCH) scripts/template.py --epochs 2 --output-dir runs/demo/template
	$(LAUNCH) scripts/regression.py --data synthetic --epochs 2 --output-dir runs/demo/regression
	$(LAUNCH) scripts/fashion_mnist.py --data synthetic --lr 0.01 --epochs 3 --output-dir runs/demo/fashion_mnist
	$(LAUNCH) scripts/segmentation.py --data synthetic --epochs 3 --output-dir runs/demo/segmentation
	$(LAUNCH) scripts/cifar100.py --data synthetic --model resnet18 --batch-size 32 --limit-train 1024 --epochs 3 \
		--output-dir runs/demo/cifar100

test: .venv/installed-test
	$(BIN)/pytest -m "not slow" -n 2 --dist loadfile

test-slow: .venv/installed-test
	$(BIN)/pytest -m "slow and not alone" -n 2 --dist loadfile
	$(BIN)/pytest -m alone

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-bench
	$(BIN)/python benchmarks/speed.py $(ARGS)
	$(BIN)/python benchmarks/cost.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/start.py

faults: .venv/installed-test
	$(BIN)/python benchmarks/faults.py $(ARGS)
	$(BIN)/python tests/generated/compare.py $(LOOPS)

# It installs nothing, so it lays the package out as an installation would.
gpu-check:
	rm -rf build/gpu-check && mkdir -p build/gpu-check
	cp -r common build/gpu-check && cp -r scripts accelerate_configs build/gpu-check/common
	PYTHONPATH="$(CURDIR)/build/gpu-check$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu_check.py

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'Python 3.11 or newer is needed: make PYTHON=python3.11')"
	$(PYTHON) -m venv .venv
