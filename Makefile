PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed

.PHONY: qualify test slow lint benchmark schema install

qualify: $(READY)
	$(BIN)/pytest -n auto --model modernbert

test: $(READY)
	$(BIN)/pytest tests/harness -n 2 --dist loadfile -m "not slow"

slow: $(READY)
	$(BIN)/pytest tests/harness -n 2 --dist loadfile -m slow -rs

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/python tests/benchmarks/speed.py --several
	$(BIN)/python tests/benchmarks/growth.py
	$(BIN)/python tests/benchmarks/precision.py

schema: $(READY)
	$(BIN)/python -c 'import json; from qualify.config.keys import FileKeys; print(json.dumps(FileKeys.model_json_schema(), indent=1))' > docs/models.schema.json

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet -c constraints.txt -e ".[laya,lora,metrics,parquet,tensorrt,dev]"
	# Only its schema is read, and what it asks of other packages would hold them back.
	$(BIN)/pip install --quiet -c constraints.txt --no-deps tritonclient
	touch $@
