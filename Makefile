PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-gpu check

install: .venv/installed

# torch goes first, because DeepSpeed's build looks for it.
.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$$(grep '^torch==' requirements.txt)"
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: install
	$(BIN)/python -m tencentpretrain demo

test: install
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

test-gpu: install
	TEST_GPU=1 $(BIN)/python -m pytest --numprocesses 4 tests/test_gpu.py

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
