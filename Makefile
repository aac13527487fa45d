PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed

TIMM := build/timm-venv
CHECKPOINTS := -n auto --models-file=tests/checkpoints.toml --reports=build/checkpoints

.PHONY: qualify models shipped-models other-models timm-models test slow lint benchmark schema install

qualify: $(READY)
	$(BIN)/pytest -n auto --model modernbert

# Real checkpoints at full size, which take too long for CI. `make -k` goes on after a failure.
models: shipped-models other-models timm-models

shipped-models: $(READY) build/laya
	$(BIN)/pytest -n auto --model modernbert,wav2vec2
	$(BIN)/pytest -n auto --model laya --checkpoint=build/laya
	$(BIN)/pytest -n auto --model snap-bert --checkpoint=google-bert/bert-base-uncased
	$(BIN)/pytest -n auto --model splade --checkpoint=google-bert/bert-base-uncased

other-models: $(READY)
	$(BIN)/hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx --local-dir build/xenova
	$(BIN)/pytest $(CHECKPOINTS)

timm-models: $(TIMM)/installed
	$(TIMM)/bin/pytest $(CHECKPOINTS) --model 'timm-*'

build/laya: | $(READY)
	$(BIN)/python scripts/make_laya_checkpoint.py $@

$(TIMM)/installed: pyproject.toml
	$(PYTHON) -m venv $(TIMM)
	$(TIMM)/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 -e ".[tensorrt,timm]"
	touch $@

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
