PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
SERVERS ?= benchmarks/servers.example.toml
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install run test test-gpu lint bench bench-compare bench-accuracy bench-sampling proto clean

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt setup.py $(wildcard server/text_generation_server/kernels/csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@# TGI's old client, for the tests. It runs with today's huggingface-hub, although it asks for an old one.
	$(BIN)/pip install --no-deps text-generation==0.7.0
	touch $@

run: install
	exec $(BIN)/text-generation-launcher --model-id $(MODEL) $(ARGS)

test: install
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest $(ARGS)

test-gpu: install
	$(BIN)/pytest gpu-tests $(ARGS)
	$(BIN)/python -m benchmarks.throughput --baselines bfloat16 --baseline-device cuda --num-shard 1

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m benchmarks.throughput $(ARGS)

bench-compare: install
	$(BIN)/python -m benchmarks.compare $(SERVERS) $(ARGS)

bench-accuracy: install
	$(BIN)/python -m benchmarks.accuracy $(SERVERS) $(ARGS)

bench-sampling: install
	$(BIN)/python -m benchmarks.sampling $(ARGS)

proto: install
	$(BIN)/python proto/make_stubs.py

clean:
	rm -rf .venv build *.egg-info server/text_generation_server/kernels/*.so
