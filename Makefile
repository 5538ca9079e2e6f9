# Each target sets up what it needs in .venv. PYTHON chooses the interpreter, TORCH the build.
BIN := .venv/bin

.PHONY: demo install test test-cuda lint

demo: .venv/has-core
	$(BIN)/emu-gen generate "a red triangle left of a blue circle" --model demo --seed 1

install: .venv/has-all

test: .venv/has-dev
	scripts/setup.sh browser
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

# The CUDA path at full size, on a card or on a stand-in for one. FULL=1 runs every case.
test-cuda: .venv-cuda/has-cuda
	OMP_NUM_THREADS=1 .venv-cuda/bin/python -m pytest tests/cuda/test_cards.py tests/cuda/test_training.py

lint: .venv/has-dev node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	npm run --silent lint

# The web page's type checker and linter. They need Node.js; the page itself does not.
node_modules: package-lock.json
	scripts/setup.sh page
	touch $@

.venv/has-%: pyproject.toml
	scripts/setup.sh $*
	touch $@

.venv-cuda/has-cuda: pyproject.toml
	scripts/setup.sh cuda
	touch $@
