PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs gpu test test-lowest lint wheel

demo: .venv/.core
	$(BIN)/ovdu demo

gpu: .venv/.core
	$(BIN)/python -m benchmarks.gpu

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install --editable ".[dev]" \
		$$(grep -oE '"[^" ]+>=[0-9.]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/')
	.venv-lowest/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build

docs: .venv/.dev
	$(BIN)/mkdocs build

wheel: .venv/.core
	.ci/check-wheel

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[dev]"
	touch $@ .venv/.core
