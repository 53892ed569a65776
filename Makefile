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
	$(BIN)/runner --save work/demo --model TinyFlow --training_dataset SyntheticFlow \
		--validation_dataset SyntheticFlow --crop_size 96 128 --batch_size 4 --number_workers 0 \
		--loss MultiScale --loss_numScales 4 --optimizer_lr 3e-3 --gradient_clip 1 \
		--schedule_lr_frequency 750 --schedule_lr_fraction 5 \
		--total_epochs 10 --train_n_batches 100 --validation_frequency 1 --log_frequency 10
	$(BIN)/runner --inference --save_flow --inference_visualize --resume work/demo \
		--inference_dataset SyntheticFlow
	@echo "For curves and pictures: $(BIN)/tensorboard --logdir work/demo"

test: install
	$(BIN)/python -m pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
