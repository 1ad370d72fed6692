PYTHON ?= python3
BIN := .venv/bin
# Each starts lab servers of its own, and spends part of its time waiting for them.
WORKERS ?= 3
BENCHMARKS ?= free alert parity telemetry health kubernetes collect stored_alert ledger web advice \
	scale free_scale whatif hangs week statement inference demo

.PHONY: demo quick quick-pytest test pytest slurm-core slurm-24.11 lint style types bench labs

demo: .venv/installed
	@$(BIN)/gputally demo

# Every test that starts no lab server and builds nothing. tests/labs/marks.py tells them apart.
quick:
	@$(MAKE) --no-print-directory --jobs 2 quick-pytest types

# The tests' frames are small, so more Polars threads only wait for one another.
quick-pytest: style
	POLARS_MAX_THREADS=1 $(BIN)/pytest -m 'not server and not build' \
		--numprocesses auto --dist loadgroup --no-loadscope-reorder

# The servers are installed beside the Python packages, and the other two run beside the tests.
test:
	@$(MAKE) --no-print-directory --jobs 2 pytest slurm-core types

# tests/labs/order.py makes the groups, and puts the slowest first.
pytest: style labs
	POLARS_MAX_THREADS=1 $(BIN)/pytest --durations 15 \
		--numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder

# The tests marked every_slurm, again on Slurm 24.11. The next target is all Slurm tests there.
slurm-core: style labs
	SLURM_LAB_VERSION=24.11 POLARS_MAX_THREADS=1 $(BIN)/pytest -m every_slurm -p no:cacheprovider

slurm-24.11: style labs
	SLURM_LAB_VERSION=24.11 POLARS_MAX_THREADS=1 $(BIN)/pytest -m slurm \
		--numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder

lint: style types

style: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: .venv/installed-dev
	nice $(BIN)/mypy
	nice $(BIN)/lint-imports

bench: .venv/installed-dev labs
	@status=0; for name in $(BENCHMARKS); do $(BIN)/python -m bench.$$name || status=1; done; exit $$status

# Needs root. Without it the tests that need a server are skipped.
labs:
	@bash tests/labs/install.sh

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable '.[server,plan]'
	@touch $@

.venv/installed-dev: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed
