# Each target sets up what it needs in .venv. PYTHON chooses the interpreter, TORCH the build.
BIN := .venv/bin

.PHONY: demo install test lint

demo: .venv/has-core
	$(BIN)/emu-gen generate "a red triangle left of a blue circle" --model demo --seed 1

install: .venv/has-all

test: .venv/has-dev
	scripts/setup.sh browser
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

.venv/has-%: pyproject.toml
	scripts/setup.sh $*
	touch $@
