PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# conda-forge has CPU builds of torch for old and new Pythons alike.
CONDA_CREATE ?= micromamba create --yes --quiet --override-channels --channel conda-forge
NEWEST_PYTHON ?= 3.14

.PHONY: install demo test test-slow test-libraries test-integration test-oldest test-newest gpu lint docs

install: $(INSTALLED)

$(INSTALLED): setup.py pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/runner --evaluate --model TinyFlow --pretrained --render_validation --inference_visualize \
		--validation_dataset SyntheticFlow --validation_dataset_scenes varied \
		--validation_dataset_length 16 --validation_dataset_size 320 448 --save work/demo-pretrained
	$(BIN)/runner --config flow/quickstart --save work/demo
	$(BIN)/runner --inference --save_flow --inference_visualize --resume work/demo
	@echo "The flow of the weights that come with TinyFlow is pictured in work/demo-pretrained"
	@echo "For curves and pictures: $(BIN)/tensorboard --logdir work/demo"

test: install
	$(BIN)/python -m compileall -q runner plugins  # once, for the many processes that tests start
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)

# The longest tests, which would take `make test` near ten minutes on two cores.
test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m slow

# The second suite, which trains code of transformers, torchmetrics, WebDataset and others.
test-libraries: .venv/libraries-installed
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) tests/libraries

.venv/libraries-installed: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[test-libraries]'
	touch $@

# The GPU tests, and the speed figures of a GPU. It installs nothing, so it needs no network.
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/speed/gpu.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The API reference, from the docstrings. A test checks that it is current.
docs: install
	$(BIN)/python docs/make_api_reference.py

# The tests against heavy tools: the ONNX tracer, inductor, timm, and s3fs with moto.
test-integration: install .envs/integration/installed
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m heavy
	.envs/integration/bin/python -m pytest tests/integration

.envs/integration/installed: setup.py
	rm -rf $(@D)
	$(CONDA_CREATE) --prefix $(CURDIR)/$(@D) python=3.12 pip pytorch-cpu 'torchvision=*=cpu*' timm
	$(@D)/bin/python -m pip install --quiet --editable '.[dev]' s3fs 'moto[server]'
	touch $@

# The suite with every requirement pinned to its lower bound in setup.py.
test-oldest: .envs/oldest/installed
	OMP_NUM_THREADS=1 CONDA_PREFIX=$(CURDIR)/$(<D) $(<D)/bin/python $(PYTEST) -m 'not heavy'

.envs/oldest/installed: setup.py
	rm -rf $(@D) && mkdir -p .envs
	grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' setup.py | grep -v setuptools | sed 's/>=/==/' > .envs/oldest.txt
	$(CONDA_CREATE) --prefix $(CURDIR)/$(@D) python=3.11 pip \
		"$$(sed -n 's/^torch==/pytorch-cpu=/p' .envs/oldest.txt)"
	$(@D)/bin/python -m pip install --quiet --constraint .envs/oldest.txt --editable '.[dev]'
	touch $@

# The suite on the newest Python that has a build of torch.
test-newest: .envs/newest/installed
	OMP_NUM_THREADS=1 CONDA_PREFIX=$(CURDIR)/$(<D) $(<D)/bin/python $(PYTEST) -m 'not heavy'

.envs/newest/installed: setup.py
	rm -rf $(@D)
	$(CONDA_CREATE) --prefix $(CURDIR)/$(@D) python=$(NEWEST_PYTHON) pip pytorch-cpu
	$(@D)/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@
