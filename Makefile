# `make demo` and `make test` each set up what they need. BUILD.md has the details.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint protos ops-page clean

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: $(VENV)/installed
	$(BIN)/tftrt demo

test: $(VENV)/installed
	$(BIN)/python -m pytest --quiet --numprocesses 2 --dist loadfile

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# An old protoc, because its code loads under every protobuf that TensorFlow 2.18 and later take.
protos:
	$(PYTHON) -m venv .venv-protos
	.venv-protos/bin/python -m pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
	.venv-protos/bin/python -m grpc_tools.protoc -Itftrt_py/_proto=protos --python_out=. --pyi_out=. protos/engine.proto

ops-page: $(VENV)/installed
	$(BIN)/python -m tftrt_py.lowering.ops_page

clean:
	rm -rf $(VENV) .venv-protos .mypy_cache .pytest_cache .ruff_cache
