PYTHON ?= python3
OUT ?= build
BIN := .venv/bin

.PHONY: install demo test test-long test-gpu bench-gpu check

install: .venv/installed

# torch goes first, because DeepSpeed's build looks for it.
.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$$(grep '^torch==' requirements.txt)"
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: install
	$(BIN)/tencentpretrain train --budget 90s --output_model_path demo_output/code --overwrite \
		--corpus_path "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')/*.py"

# Many tests start processes. Where Python writes no bytecode by itself, each would compile the package again.
test: install
	$(BIN)/python -m compileall -q tencentpretrain
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

test-long: install
	LONG_TESTS=1 $(MAKE) test

test-gpu: install
	TEST_GPU=1 $(BIN)/python -m pytest --numprocesses 4 tests/engines/test_gpu.py

# It installs nothing, so that it runs where there is no network: in .venv if there is one, else in $(PYTHON).
bench-gpu:
	mkdir -p $(OUT)
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/throughput.py --gpu --precision bf16 --made_up_data \
		--attention sdpa --switches lm_full --steps 8 --minutes 7.5 \
		--json $(OUT)/bench-gpu.json --profile $(OUT)/bench-gpu-profile.txt

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
