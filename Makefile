PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# A change to any of these needs a new build. Python sources are used in place.
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt \
	$(wildcard fusion/backend/*.* fusion/runtime/* fusion/emulator/*)

# The tests that cover the most in the least time.
QUICK := $(addprefix tests/, ptx cost emulator forecast/test_calls.py forecast/test_operators.py \
	forecast/test_estimate.py report test_dump.py test_options.py test_outputs.py test_sizes.py test_structure.py \
	kernels/test_cases.py kernels/test_settings.py kernels/test_work.py kernels/matrix/test_tiles.py \
	kernels/matrix/test_work.py passes/test_join_heads.py passes/test_rewrites_products.py \
	passes/test_spellings.py passes/test_unfold_attention.py planner/test_plan.py planner/test_plan_products.py \
	planner/test_branches.py runtime/test_decode.py runtime/test_launch_plans.py runtime/test_values.py \
	runtime/test_version_1.py verification/test_compare.py measure/test_parts.py weaver/test_choose.py \
	weaver/test_hazards.py weaver/test_schedule.py weaver/test_uniformity.py service/test_store.py \
	service/test_refusals.py tuning/test_database.py)

.PHONY: demo serve quick test lint docs install

demo: $(VENV)/.installed
	$(BIN)/python -m onnxweave_service.demo models/example.onnx

serve: $(VENV)/.installed
	$(BIN)/onnxweave-service serve $(ARGS)

quick:
	$(MAKE) test ARGS='$(QUICK) $(ARGS)'

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/cmake -S . -B build/lint -DCMAKE_BUILD_TYPE=Release -DONNXWEAVE_WERROR=ON --log-level=WARNING
	$(BIN)/cmake --build build/lint

docs: $(VENV)/.installed-dev
	$(BIN)/python -m tests.docs.generate

install: $(VENV)/.installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ $(VENV)/.installed
