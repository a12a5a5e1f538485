PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
MAMBA := micromamba create --yes --quiet --channel conda-forge
ENGINE := .venv/.has-engine
DEV := .venv/.has-dev
PEERS := .tools/peers/.installed

.PHONY: demo test lint faults fuzz mutants tools bench
.PHONY: check-install check-receipts receipts schemas commands constraints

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

# Ten minutes each on the GGUF header reader and the receipt loader.
fuzz: $(DEV)
	$(PIP) --editable ".[fuzz]"
	$(BIN)/python -m fuzz.gguf_header -max_total_time=600
	$(BIN)/python -m fuzz.receipt -max_total_time=600

# Mutation testing of the gates and the verifier. The last line lists the survivors.
mutants: $(DEV)
	$(PIP) --editable ".[mutants]"
	$(BIN)/mutmut run
	$(BIN)/mutmut results

# Runs the benchmarks that are stale, and those named as in AGAIN="kld sweep".
bench: $(ENGINE) $(PEERS)
	@# The peers have bytecode, and an editable install may not.
	$(BIN)/python -m compileall -q quantledger
	rm -f $(AGAIN:%=benchmarks/out/%.json)
	PYTHONPATH="$(CURDIR)" $(BIN)/quantledger run benchmarks/bench.toml
	cp benchmarks/out/bench.receipt.json receipts/
	$(BIN)/python -m benchmarks.page

$(PEERS): benchmarks/peers.txt | .tools/bin/ollama
	$(PYTHON) -m venv .tools/peers
	.tools/peers/bin/pip install --quiet --requirement $<
	@touch $@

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
	$(BIN)/quantledger verify receipts/bench.receipt.json --plan benchmarks/bench.toml
	$(BIN)/python -m benchmarks.page --check

receipts: demo
	cp quantledger-demo/audit.toml receipts/demo.toml
	cp quantledger-demo/out/audit.receipt.json receipts/demo.receipt.json
	cp quantledger-demo/out/audit.report.md receipts/demo.report.md
	$(BIN)/quantledger report receipts/demo.receipt.json --into README.md
	$(BIN)/python -m benchmarks.page

schemas: $(DEV)
	$(BIN)/python -m quantledger.schemas.publish schemas

commands: $(DEV)
	$(BIN)/python -m quantledger.cli.reference docs/commands.md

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
