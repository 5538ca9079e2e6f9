# Each target sets up what it needs in .venv. PYTHON chooses the interpreter, TORCH the build.
BIN := .venv/bin
PYTEST := -m pytest -n auto --maxprocesses 4 --dist loadfile
TESTS := OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)
CUDA_TESTS := -m pytest -o faulthandler_timeout=3600 $(wildcard tests/cuda/test_*.py)

.PHONY: demo install test test-slow test-cuda test-windows lint

demo: .venv/has-core
	$(BIN)/emu-gen generate "a red triangle left of a blue circle" --model demo --seed 1

install: .venv/has-all

test: .venv/has-dev
	$(TESTS) -m "not slow"

test-slow: .venv/has-dev
	scripts/setup.sh browser
	scripts/setup.sh nginx
	$(TESTS) -m slow

# The CUDA path at full size, on a card or on a stand-in for one. The newest torch is the one that
# users get, and the oldest that is supported takes fewer cases. FULL=1 runs every case on both.
test-cuda: .venv-cuda-newest/has-cuda .venv-cuda/has-cuda
	OMP_NUM_THREADS=1 .venv-cuda-newest/bin/python $(CUDA_TESTS)
	OMP_NUM_THREADS=1 .venv-cuda/bin/python $(CUDA_TESTS) $(if $(FULL),,-k "u0-4b-8GB or test_graphs")

# The quick tier in Windows' Python, under Wine.
test-windows: .venv-windows/has-dev
	OMP_NUM_THREADS=1 scripts/wine.sh $(PYTEST) -m "not slow"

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

.venv-cuda-newest/has-cuda: pyproject.toml
	scripts/setup.sh cuda-newest
	touch $@

.venv-windows/has-dev: pyproject.toml scripts/wine.sh
	scripts/wine.sh setup
	touch $@
