# Each target sets up all that it needs in $(VENV), and installs again only when pyproject.toml changes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Vendor files and ImageNet samples that cannot be shipped. Without them, the tests that read them skip.
QFORGE_TEST_DATA ?= $(abspath $(wildcard ../shared))
export QFORGE_TEST_DATA

IMAGENET_CALIBRATION ?= $(QFORGE_TEST_DATA)/data/imagenet-calib.tar
IMAGENET_TEST ?= $(QFORGE_TEST_DATA)/data/imagenet-val.tar

.PHONY: demo test lint compare study study-tables zoo gx-toolchain test-rockchip compare-rockchip

demo: $(VENV)/.installed
	$(BIN)/python -m qforge quant=adaround target=ax650 $(ARGS)

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

compare: $(VENV)/.installed
	$(BIN)/pip install --editable ".[experiments]"
	$(BIN)/pip install --no-deps --requirement experiments/zoo/packages.txt
	$(BIN)/python -m experiments.comparison --calibration "$(IMAGENET_CALIBRATION)" \
		--validation "$(IMAGENET_TEST)" $(ARGS)

# One study of experiments/, and its table: make study NAME=calibration_size ARGS="input=model.onnx ..."
STUDIES := $(patsubst experiments/%/sweep/study.yaml,%,$(wildcard experiments/*/sweep/study.yaml))
OUT ?= outputs/$(NAME)

study: $(VENV)/.installed
	$(if $(filter $(NAME),$(STUDIES)),,$(error Set NAME to one of: $(STUDIES)))
	$(BIN)/qforge -m --config-dir experiments/$(NAME) sweep=study output_dir="$(OUT)" $(ARGS); \
		status=$$?; $(BIN)/qforge compare "$(OUT)" && exit $$status

# Runs every study on the demo, and replaces what follows the heading "Results" in its README.
study-tables: $(VENV)/.installed
	set -e; out=$$(mktemp -d); trap 'rm -rf "$$out"' EXIT; for name in $(STUDIES); do \
		$(MAKE) --old-file=$(VENV)/.installed study NAME=$$name OUT="$$out/$$name"; \
		readme=experiments/$$name/README.md; \
		{ sed '/^## Results$$/q' $$readme; echo; cat "$$out/$$name/compare.md"; } > "$$out/README.md"; \
		cp "$$out/README.md" $$readme; \
	done

zoo: $(VENV)/.installed
	$(BIN)/pip install --editable ".[zoo]"
	$(BIN)/pip install --no-deps --requirement experiments/zoo/packages.txt
	$(BIN)/python -m experiments.zoo --imagenet-calibration "$(IMAGENET_CALIBRATION)" \
		--imagenet-test "$(IMAGENET_TEST)" $(ARGS)

# NationalChip's compiler, in an environment of its own: in qforge's cache, or in $(GX_TOOLCHAIN).
gx-toolchain:
	scripts/install_gx_toolchain.sh "$(GX_TOOLCHAIN)"

# Installs Rockchip's toolkit in qforge's cache (5 GB). Without it, the tests that need it skip.
test-rockchip: $(VENV)/.installed-dev
	$(BIN)/qforge install-rknn
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/targets/rockchip $(ARGS)

compare-rockchip: $(VENV)/.installed
	$(BIN)/pip install --editable ".[experiments]"
	$(BIN)/pip install --no-deps --requirement experiments/zoo/packages.txt
	$(BIN)/qforge install-rknn
	$(BIN)/python -m experiments.rockchip --data "$(QFORGE_TEST_DATA)/data" \
		--detectors "$(QFORGE_TEST_DATA)/models" $(ARGS)

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("qforge needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[dev]"
	touch $@ $(VENV)/.installed
