PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed

VISION := build/vision-venv
CHECKPOINTS := -n auto --models-file=tests/checkpoints.toml --reports=build/checkpoints

.PHONY: qualify models shipped-models other-models timm-models test slow yolo lint architectures benchmark schema install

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
	QUALIFY_TEST_FULL_SIZE=1 $(BIN)/pytest tests/harness/test_real_modernbert.py tests/harness/test_real_wav2vec2.py

timm-models: $(VISION)/installed
	$(VISION)/bin/pytest $(CHECKPOINTS) --model 'timm-*'

build/laya: | $(READY)
	$(BIN)/python scripts/make_laya_checkpoint.py $@

# timm and Ultralytics need torchvision, which does not load beside the CPU build of torch.
$(VISION)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VISION)
	grep -v '^torch==' constraints.txt > $(VISION)/constraints.txt
	$(VISION)/bin/pip install --quiet --no-compile -c $(VISION)/constraints.txt \
		torch==2.14.1 torchvision==0.29.1 -e ".[metrics,tensorrt,timm,ultralytics]"
	touch $@

test: $(READY)
	$(BIN)/pytest tests/harness -n 2 --dist loadfile -m "not slow"

slow: $(READY)
	$(BIN)/pytest tests/harness -n 2 --dist loadfile -m slow -rs

yolo: $(VISION)/installed
	$(VISION)/bin/pytest tests/harness/test_yolo.py --reports=build/yolo-reports

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

architectures: $(READY)
	$(BIN)/python tests/benchmarks/exportable.py

benchmark: $(READY)
	$(BIN)/python tests/benchmarks/speed.py --several
	$(BIN)/python tests/benchmarks/waiting.py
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
