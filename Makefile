BIN := .venv/bin

.PHONY: setup test lint demo install-check gpu-check FORCE

setup: .venv/everything

# Runs every time, but changes the file only if .venv is missing or has another Python version.
.venv/pyvenv.cfg: FORCE
	@PYTHON='$(PYTHON)' sh tools/create_venv.sh

# The demo needs no extra, so it does not wait for them.
.venv/product: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/everything: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable '.[dev,iq,s3,gs]'
	touch .venv/product $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests start many processes, which would each compile the source if PYTHONDONTWRITEBYTECODE is set.
test: lint
	$(BIN)/python -m compileall -q pipeline ncd tools
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not gpu'
	$(BIN)/pytest -q -m gpu tests/gpu

demo: .venv/product
	$(BIN)/ncd demo

install-check: setup
	$(BIN)/python -m tools.check_install

gpu-check: setup
	$(BIN)/python -m tools.gpu_check $(addprefix --part ,$(PARTS))
