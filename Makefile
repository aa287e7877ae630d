# The tasks' aliases are in trainrig/starter/tasks.mk, which `trainrig init` also gives to users' projects.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
TRAINRIG = $(BIN)/fab
CLOUDS := $(patsubst provision/%/provider.py,%,$(wildcard provision/*/provider.py))
EXTRAS := $(CLOUDS) trainer board notify rehearse dev
.DEFAULT_GOAL := help

# Each target installs only the extras that it needs.
hash := \#
named := $(shell $(if $(INVENTORY),cat '$(INVENTORY)',echo 'provider: $(PROVIDER)') 2>/dev/null | tr -d '\000\r"' | tr A-Z a-z | grep -a '^[^a-z$(hash)]*provider:')
cloud := $(foreach name,$(CLOUDS),$(if $(findstring $(name),$(named)),$(name)))
rehearsing := $(if $(filter-out 0 no false,$(REHEARSE)),rehearse)
NEEDS := $(addprefix $(VENV)/.with-,base $(cloud) $(rehearsing) $(filter board,$(MAKECMDGOALS)) $(if $(filter offers,$(MAKECMDGOALS)),$(CLOUDS)))
EVERYTHING := $(VENV)/.with-everything
SHELLCHECK := tests/images/test_shellcheck.py

include trainrig/starter/tasks.mk

.PHONY: help demo install test check test-system test-live chaos bench lock
help:
	@echo "make demo | test | check | install | test-system | test-live | chaos | bench | lock"
	@echo "make up PROVIDER=local|ssh|aws|alibaba|tpu [YES=1] [REHEARSE=1] [ARGS=...], make train, make down"

demo: $(VENV)/.with-base
	@$(TRAINRIG) run --provider local

install: $(EVERYTHING)

test: $(EVERYTHING)
	$(BIN)/pytest --numprocesses 6 --dist loadfile --ignore $(SHELLCHECK) $(value ARGS)

check: $(EVERYTHING)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q $(SHELLCHECK)

test-system: $(EVERYTHING)
	$(BIN)/pytest -m system --numprocesses 3 --dist loadgroup --timeout 3600 $(value ARGS)

test-live: $(EVERYTHING)
	PROVIDER='$(PROVIDER)' $(BIN)/pytest -m live --timeout 3600 tests/live $(value ARGS)

chaos: $(EVERYTHING)
	$(BIN)/pytest -m chaos --numprocesses 4 --maxschedchunk 1 --timeout 1800 $(value ARGS)

bench: $(EVERYTHING)
	$(BIN)/python -m benchmarks $(value ARGS)

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate \
		$(addprefix --extra ,$(EXTRAS)) setup.cfg --output-file requirements.lock

install_with = $(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python --constraints requirements.lock --editable

$(BIN)/uv:
	@$(PYTHON) scripts/make_venv.py $(VENV)

$(VENV)/.with-base: setup.cfg requirements.lock | $(BIN)/uv
	@echo "Installing trainrig into $(VENV)" >&2
	@$(install_with) . && touch $@

# This removes what setup.cfg no longer names, so that the tests see what they would on a fresh machine.
$(EVERYTHING): setup.cfg requirements.lock | $(BIN)/uv
	@echo "Installing trainrig with every extra into $(VENV)" >&2
	@$(install_with) ".[$$(echo $(EXTRAS) | tr ' ' ,)]" --exact && touch $@ $(addprefix $(VENV)/.with-,base $(EXTRAS))

$(VENV)/.with-%: setup.cfg requirements.lock | $(VENV)/.with-base
	@echo "Installing the $* extra into $(VENV)" >&2
	@$(install_with) '.[$*]' && touch $@
