PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
SERVERS ?= benchmarks/servers.example.toml
export HOSTS ?= .hosts
BIN := .venv/bin
INSTALLED := .venv/.installed
LIST_DEPENDENCIES := import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*project["dependencies"], *project["optional-dependencies"]["dev"], sep="\n")
LIST_RAY := import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["ray"], sep="\n")

.PHONY: install run test gpu-kit test-gpu test-stress test-cluster test-integrations test-install lint
.PHONY: test-agents test-kernels bench bench-compare bench-accuracy bench-sampling bench-neighbours proto clean

install: $(INSTALLED)

$(INSTALLED): .venv/.dependencies .venv/.package
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Apart from the package, so that `make -j2` fetches them while the kernels compile.
.venv/.dependencies: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -c '$(LIST_DEPENDENCIES)' > $@.txt
	$(BIN)/pip install --constraint constraints.txt --requirement $@.txt
	@# TGI's old client, for the tests. It runs with today's huggingface-hub, although it asks for an old one.
	$(BIN)/pip install --no-deps text-generation==0.7.0
	touch $@

.venv/.package: pyproject.toml setup.py $(shell find server/text_generation_server/kernels/csrc -type f) | $(BIN)/pip
	$(BIN)/pip install --no-deps --editable .
	touch $@

.PHONY: install-ray
install-ray: install
	$(BIN)/python -c '$(LIST_RAY)' | $(BIN)/pip install --constraint constraints.txt --requirement /dev/stdin

run: install
	exec $(BIN)/text-generation-launcher --model-id $(MODEL) $(ARGS)

test: install
	$(BIN)/python integration-tests/get_browser.py
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest --dist=loadgroup --no-loadscope-reorder $(or $(ARGS),-n 2 -m 'not slow')

gpu-kit: install
	$(BIN)/python gpu-tests/kit.py $(ARGS)

# It does not install, since an offline machine runs it from the kit, with its own Python.
test-gpu: PYTHON = $(if $(wildcard $(INSTALLED)),$(BIN)/python,python3)
test-gpu:
	$(PYTHON) gpu-tests/run.py $(ARGS)

test-stress: install
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -s stress-tests $(ARGS)
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -m slow

test-cluster: install-ray
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -s cluster-tests $(ARGS)

# Each host has an environment of its own, as their pins exclude each other.
$(HOSTS)/%/.built: host-tests/environments/%.sh | install
	rm -rf $(@D)
	$< $(@D)
	touch $@

test-integrations: $(HOSTS)/llama_cpp/.built $(HOSTS)/vllm/.built $(HOSTS)/triton/.built $(HOSTS)/quantizers/.built
	PYTHONPATH=server:proto $(HOSTS)/llama_cpp/bin/python -m pytest host-tests/test_llama_cpp.py
	PYTHONPATH=server:proto $(HOSTS)/vllm/bin/python -m pytest host-tests/test_vllm.py
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest host-tests/test_triton.py host-tests/test_converted.py
	$(BIN)/pytest host-tests/test_quantized.py

test-agents: $(HOSTS)/agents/.built
	CUDA_VISIBLE_DEVICES= LAUNCHER=$(BIN)/text-generation-launcher $(HOSTS)/agents/bin/python -m pytest host-tests/test_agents.py $(ARGS)

test-kernels: install
	$(BIN)/pytest kernel-tests $(ARGS)

test-install: install
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest install-tests $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: install
	$(BIN)/python -m benchmarks.throughput $(ARGS)

bench-compare: install
	$(BIN)/python -m benchmarks.compare $(SERVERS) $(ARGS)

bench-accuracy: install
	$(BIN)/python -m benchmarks.accuracy $(SERVERS) $(ARGS)

bench-sampling: install
	$(BIN)/python -m benchmarks.sampling $(ARGS)

bench-neighbours: install
	$(BIN)/python -m benchmarks.neighbours $(ARGS)

proto: install
	$(BIN)/python proto/make_stubs.py

clean:
	rm -rf .venv .hosts .gpu-kit build *.egg-info server/text_generation_server/kernels/*.so
