# Every target but benchmark-gpu and test-lowest sets up .venv first, if it has to.
PYTHON ?= python3
BIN := .venv/bin
MOST_LINES := 29000
QUICK := --numprocesses 2 --dist loadgroup --ignore tests/isolated -m "not slow"

.PHONY: demo test test-slow test-cluster test-lowest lint benchmark benchmark-gpu install

demo: install
	$(BIN)/orch sweep sweeps/demo.yaml
	$(BIN)/orch report results/demo

test: install
	$(BIN)/pytest $(QUICK)

test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --ignore tests/isolated -m slow

# It needs root, sshd, rsync, ip and strace. `ray stop` kills by name, so it runs in namespaces of its own.
test-cluster: install
	unshare --net --pid --mount --fork --kill-child --mount-proc bash -c '$(BIN)/pytest tests/isolated $(ARGS); exit $$?'

# The quick tests in an environment of their own, with each library at its lower bound in pyproject.toml.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	sed -nE '/^dependencies/,/^]/s/^ *"(.*)>=([^,"]*).*/\1==\2/p' pyproject.toml > .venv-lowest/lowest.txt
	.venv-lowest/bin/pip install --constraint .venv-lowest/lowest.txt --editable '.[dev]'
	.venv-lowest/bin/pytest $(QUICK)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@lines=$$(find orchestrator tasks -name '*.py' -exec cat {} + | wc -l); \
	echo "The source has $$lines lines, and may have $(MOST_LINES)."; test $$lines -le $(MOST_LINES)

benchmark: install
	$(BIN)/python -m benchmarks.scoring
	$(BIN)/python -m benchmarks.methods
	$(BIN)/python -m benchmarks.cells
	$(BIN)/python -m benchmarks.paper
	$(BIN)/python -m benchmarks.predict
	$(BIN)/python -m benchmarks.texts

# This one installs nothing, so that it also runs on a machine without a network. Without a GPU, it measures the CPU.
benchmark-gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.embedding

install: .venv/.installed

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "orch needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
