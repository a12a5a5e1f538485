PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
MAMBA := micromamba create --yes --quiet --channel conda-forge
ENGINE := .venv/.has-engine
DEV := .venv/.has-dev

.PHONY: demo test lint faults tools check-install check-receipts receipts schemas constraints

demo: $(ENGINE)
	$(BIN)/quantledger demo

test: $(DEV)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(DEV)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# The long form of the fault tests.
faults: $(DEV)
	KILLS=200 HISTORIES=200 $(BIN)/pytest tests/pipeline/test_faults.py tests/pipeline/test_against_a_naive_model.py

# Stock llama.cpp, Ollama and actionlint, which some tests compare with or drive.
tools: .tools/bin/ollama

# Ollama gets a prefix of its own: beside llama.cpp it would load that one's ggml, and crash.
.tools/bin/ollama:
	$(MAMBA) --prefix "$(CURDIR)/.tools" "llama.cpp=9222=cpu*" actionlint
	$(MAMBA) --prefix "$(CURDIR)/.tools/ollama" "ollama=0.24.0=cpu*"
	ln -s ../ollama/bin/ollama $@

check-install: $(DEV)
	.ci/check-install

check-receipts: $(DEV)
	$(BIN)/quantledger verify receipts/demo.receipt.json --plan receipts/demo.toml
	$(BIN)/quantledger report receipts/demo.receipt.json -o receipts/demo.report.md --check
	$(BIN)/quantledger report receipts/demo.receipt.json --into README.md --check

receipts: demo
	cp quantledger-demo/audit.toml receipts/demo.toml
	cp quantledger-demo/out/audit.receipt.json receipts/demo.receipt.json
	cp quantledger-demo/out/audit.report.md receipts/demo.report.md
	$(BIN)/quantledger report receipts/demo.receipt.json --into README.md

schemas: $(DEV)
	$(BIN)/python -m quantledger.schemas.publish schemas

constraints:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/^llama.cpp.python.*-\([0-9.]*\)-py3.*/llama-cpp-python==\1/' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

# pip keeps the engine's wheel in its cache, so a machine compiles it once.
$(ENGINE): pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing. The first time, this compiles the engine: about 7 minutes on two cores."
	$(PIP) --editable ".[engine]"
	@$(BIN)/python -m compileall -q quantledger
	@touch $@

$(DEV): $(ENGINE)
	$(PIP) --editable ".[engine,cluster,dev]"
	@touch $@
