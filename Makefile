PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test lint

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
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
