# make demo [MODEL=openai/gpt-5.5]    the real codex in a scratch folder
# make test [FILTER=read_only]        every test, or those whose name holds FILTER
# make bench [FILTER=codex] [RUNS=15] cavvy beside the runtimes driven directly
# make lint                           rustfmt and Clippy
# make install [PREFIX=~/.local]      cavvy and cavvyd, into PREFIX/bin

CARGO ?= cargo
CARGO_TARGET_DIR ?= target
PREFIX ?= $(HOME)/.local
# These are taken from the command line only, so that a stray variable cannot spend money on a
# real model or narrow the tests.
MODEL :=
FILTER :=
RUNS := 15

DEBUG := $(CARGO_TARGET_DIR)/debug
RELEASE := $(CARGO_TARGET_DIR)/release

.PHONY: build packages demo test bench lint install

build:
	$(CARGO) build --locked --workspace

packages:
	@tests/packages.sh

demo: packages
	$(CARGO) build --locked --workspace
	@$(DEBUG)/cavvy-dev demo $(if $(MODEL),--model '$(MODEL)')

test: packages
	$(CARGO) build --locked --workspace --all-targets
	$(DEBUG)/cavvy-dev fetch
	$(CARGO) test --locked --workspace --no-fail-fast -- $(FILTER)

bench: packages
	$(CARGO) build --locked --workspace --release
	@$(RELEASE)/cavvy-dev bench --runs '$(RUNS)' '$(FILTER)'

lint:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings

install:
	$(CARGO) build --locked --release -p cavvy -p cavvyd
	install -D -m 755 -t '$(DESTDIR)$(PREFIX)/bin' $(RELEASE)/cavvy $(RELEASE)/cavvyd
