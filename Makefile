# make demo [MODEL=openai/gpt-5.5]    the real codex in a scratch folder
# make picture                        the README's picture, from a real run
# make test [FILTER=read_only]        every test, or those whose name holds FILTER
# make test-python [FILTER=undo]      only those of the Python SDK
# make test-console [FILTER=hub]      only those of the web console, in Chromium
# make test-slow [FILTER=journal]     the limits that take seconds or minutes to reach
# make test-vm [FILTER=limits]        cgroups, systemd, the .deb and Linux 6.1, in an emulated guest
# make test-real [FILTER=chat]        tool calls, a policy and an overflow on llama.cpp and a small model
# make test-projects [FILTER=rust]    well-known projects' own tests, outside and inside a sandbox
# make bench [FILTER=codex] [RUNS=15] cavvy beside its peers, and the runtimes driven directly
# make soak [SEED=7]                  10,000 turns with faults on one daemon, and a search for leaks
# make fuzz [FILTER=git] [TIME=60]    each fuzz target for that many seconds
# make package [PROFILE=dev]          a .deb and a tarball, in target/package
# make test-install                   a codex turn from the .deb and from cargo install
# make prices                         the table of prices, from the newest litellm and genai-prices
# make web                            the web console's bundle, in daemon/web/dist
# make web-pictures                   every screen of the console, in target/pictures
# make lint                           the formatters, linters and type checkers, and the API's compatibility
# make install [PREFIX=~/.local]      cavvy and cavvyd, into PREFIX/bin

CARGO ?= cargo
CARGO_TARGET_DIR ?= target
PREFIX ?= $(HOME)/.local
# These are taken from the command line only, so that a stray variable cannot spend money on a
# real model or narrow the tests.
MODEL :=
FILTER :=
RUNS := 15
SEED :=
TIME := 60
PROFILE := release
MARKS :=

DEBUG := $(CARGO_TARGET_DIR)/debug
RELEASE := $(CARGO_TARGET_DIR)/release
VENV := $(abspath $(CARGO_TARGET_DIR))/python
SDK := $(wildcard client/python/*.* client/python/src/cavvy/*.* proto/cavvy/v1/*.proto proto/*.txt) \
	proto/variables.txt
# pytest exits with 5 if the filter matches none of its tests.
pytest = $(VENV)/bin/pytest -q -p no:cacheprovider $(1) $(MARKS) \
	$(if $(FILTER),-k '$(subst ::, and ,$(FILTER))' || [ $$? = 5 ])
PYTEST = $(call pytest,client/python)
WEB := daemon/web
WEB_TOOLS := $(WEB)/node_modules/.package-lock.json
PRICES := $(abspath $(CARGO_TARGET_DIR))/prices
REAL := $(abspath $(CARGO_TARGET_DIR))/real
PACKAGE := $(CARGO_TARGET_DIR)/package
# The packages of the tests, which must not be taken for a release.
TEST_PACKAGE := $(DEBUG)/package

.PHONY: build build-tests packages demo picture web web-pictures test test-python test-console test-slow test-real test-projects test-package test-vm test-install package bench soak fuzz prices lint install

build:
	$(CARGO) build --locked --workspace

packages:
	@tests/packages.sh

demo: packages
	$(CARGO) build --locked --workspace
	@$(DEBUG)/cavvy-dev demo $(if $(MODEL),--model '$(MODEL)')

picture: packages build
	$(DEBUG)/cavvy-dev picture docs/run.svg

$(WEB_TOOLS): $(WEB)/package-lock.json | packages
	cd $(WEB) && npm ci --silent
	@touch $@

web: $(WEB_TOOLS)
	cd $(WEB) && npm run --silent build

web-pictures: build $(VENV)/sdk
	$(DEBUG)/cavvy-dev fetch
	PYTHONPATH=client/python/tests $(VENV)/bin/python tests/console/pictures.py '$(CARGO_TARGET_DIR)/pictures'
	cp '$(CARGO_TARGET_DIR)/pictures/transcript-desktop-light.png' docs/console.png

$(VENV)/tools: client/python/requirements-dev.txt tests/console/requirements.txt | packages
	python3 -m venv --clear '$(VENV)'
	$(VENV)/bin/pip install -q --disable-pip-version-check $(addprefix -r ,$^)
	@touch $@

# This also generates client/python/src/cavvy/v1, which mypy reads.
$(VENV)/sdk: $(VENV)/tools $(SDK)
	$(VENV)/bin/pip install -q --disable-pip-version-check ./client/python
	@touch $@

build-tests: packages
	$(CARGO) build --locked --workspace --all-targets

# The tests spend much of their time waiting, so more of them run at once than there are processors.
test: export RUST_TEST_THREADS ?= $(shell echo $$((2 * $$(nproc))))
test: build-tests $(VENV)/sdk $(WEB_TOOLS)
	$(DEBUG)/cavvy-dev fetch
	( { $(call pytest,tests/console); }; console=$$?; { $(PYTEST); } && exit $$console ) \
		>'$(DEBUG)/pytest.log' 2>&1 & python=$$!; \
	$(CARGO) test --locked --workspace --no-fail-fast -- $(FILTER); \
	rust=$$?; wait $$python; python=$$?; cat '$(DEBUG)/pytest.log'; exit $$((rust | python))

test-python: build $(VENV)/sdk
	$(DEBUG)/cavvy-dev fetch
	$(PYTEST)

test-console: build $(VENV)/sdk $(WEB_TOOLS)
	$(DEBUG)/cavvy-dev fetch
	$(call pytest,tests/console)

# Nearly all of these only wait, so they run at once.
test-slow: MARKS := -m slow
test-slow: build-tests $(VENV)/sdk
	@tests/packages.sh slow
	$(DEBUG)/cavvy-dev fetch
	{ $(PYTEST); } & python=$$!; \
	$(CARGO) test --locked --workspace --no-fail-fast -- --ignored --test-threads 32 $(FILTER); \
	rust=$$?; wait $$python && exit $$rust

$(REAL)/llama/installed:
	@command -v micromamba >/dev/null || { \
		echo 'make test-real installs llama.cpp from conda-forge, and needs micromamba on PATH.' >&2; \
		exit 1; }
	rm -rf '$(@D)'
	micromamba create -q -y -r '$(REAL)/mamba' -p '$(@D)' --override-channels -c conda-forge \
		'llama.cpp=9222=cpu*'
	@touch $@

$(REAL)/model.gguf: tests/real/convert.py tests/real/requirements.txt | packages
	python3 -m venv --clear '$(REAL)/python'
	$(REAL)/python/bin/pip install -q --disable-pip-version-check -r tests/real/requirements.txt
	HF_HOME='$(REAL)/huggingface' $(REAL)/python/bin/python $< \
		HuggingFaceTB/SmolLM2-135M-Instruct '$(REAL)/download' $@

test-real: $(REAL)/llama/installed $(REAL)/model.gguf build
	@$(DEBUG)/cavvy-dev real '$(REAL)/llama/bin/llama-server' '$(REAL)/model.gguf' \
		tests/real/template.jinja '$(FILTER)'

test-projects: packages build
	@tests/packages.sh projects
	@$(DEBUG)/cavvy-dev projects '$(FILTER)'

test-package: packages build
	@rm -rf '$(TEST_PACKAGE)'
	@COMPRESSION=1 packaging/build.sh '$(DEBUG)' '$(TEST_PACKAGE)' >/dev/null

test-vm: test-package
	@tests/packages.sh vm
	@tests/vm/run.sh '$(DEBUG)' '$(FILTER)' '$(DEBUG)/scripted-model' '$(TEST_PACKAGE)'/* \
		"$$(PATH=$$PATH:/usr/sbin; command -v nats-server)"

test-install: test-package
	@CARGO='$(CARGO)' tests/install.sh '$(DEBUG)' '$(TEST_PACKAGE)'/*.deb

package:
	$(CARGO) build --locked --profile '$(PROFILE)' -p cavvy -p cavvyd
	@packaging/build.sh '$(if $(filter dev,$(PROFILE)),$(DEBUG),$(RELEASE))' '$(PACKAGE)'

bench:
	@tests/packages.sh bench
	$(CARGO) build --locked --workspace --release
	@$(RELEASE)/cavvy-dev bench --runs '$(RUNS)' '$(FILTER)'

soak: packages build
	@$(DEBUG)/cavvy-dev soak $(if $(SEED),--seed '$(SEED)')

fuzz:
	@tests/packages.sh fuzz
	@CARGO='$(CARGO)' tests/fuzz/run.sh '$(abspath $(CARGO_TARGET_DIR))/fuzz' '$(TIME)' '$(FILTER)'

prices: packages
	python3 -m venv --clear '$(PRICES)'
	$(PRICES)/bin/pip install -q --disable-pip-version-check genai-prices
	$(PRICES)/bin/pip download -q --disable-pip-version-check --no-deps -d '$(PRICES)' litellm
	$(PRICES)/bin/python daemon/src/gateway/prices.py $(PRICES)/litellm-*.whl >'$(PRICES)/prices.tsv'
	mv '$(PRICES)/prices.tsv' daemon/src/gateway/prices.tsv

lint: $(VENV)/sdk $(WEB_TOOLS)
	cd $(WEB) && npm run --silent lint
	tests/breaking.sh
	$(VENV)/bin/ruff format --no-cache --check .
	$(VENV)/bin/ruff check --no-cache .
	cd client/python && $(VENV)/bin/mypy --cache-dir '$(VENV)/mypy'
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings

install:
	$(CARGO) build --locked --release -p cavvy -p cavvyd
	install -D -m 755 -t '$(DESTDIR)$(PREFIX)/bin' $(RELEASE)/cavvy $(RELEASE)/cavvyd
