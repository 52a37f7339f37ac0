# Needs Python 3.11 to 3.14 and make. Everything else is installed into .venv and .venvs on first use.
PYTHON ?= python3
NEWEST_PYTHON ?= python3.14
# For `make test-heavy`: axolotl needs Python 3.12 or later.
AXOLOTL_PYTHON ?= python3.12
VENV ?= .venv
OUT ?= out
PACKED ?= packed
MEGATRON ?= megatron
BIN := $(VENV)/bin
ORACLE := .venvs/oracle
ORACLE4 := .venvs/oracle4
LOWEST := .venvs/lowest
NEWEST := .venvs/newest
HEAVY := .venvs/heavy
AXOLOTL := .venvs/axolotl
LLAMAFACTORY := .venvs/llamafactory

# A path is text. Make never expands these, and the shell reads them from the environment.
OUT_IS_DEFAULT := $(filter file,$(origin OUT))
PACKED_IS_GIVEN := $(filter-out file,$(origin PACKED))
PATHS := TOKENIZER TOKENIZERS CORPUS BLOCKLIST OUT PACKED MEGATRON MIX SELECTION PROSE
$(foreach name,$(PATHS),$(eval override $(name) := $$(value $(name))))
export $(PATHS)
PRESETS := $(basename $(notdir $(wildcard conf/tokenizer/*.yaml)))
TOKENIZER_KEY = $(if $(TOKENIZER),$(if $(filter-out $(PRESETS),$(TOKENIZER)),"tokenizer.path=$$TOKENIZER","tokenizer=$$TOKENIZER"))
# A config file in ARGS outranks the defaults here.
OWN_CONFIG = $(findstring --config-,$(ARGS))
CORPUS_KEY = $(if $(filter-out sample,$(CORPUS)),"corpus.path=$$CORPUS",$(if $(findstring corpus.path=,$(ARGS))$(findstring corpus.dataset=,$(ARGS))$(OWN_CONFIG),,corpus=sample))
OUT_KEY = $(if $(and $(OWN_CONFIG),$(OUT_IS_DEFAULT)),,"output.dir=$$OUT")
CORPUS_KEYS = $(CORPUS_KEY) $(if $(BLOCKLIST),"corpus.blocklist=$$BLOCKLIST")
KEYS = $(TOKENIZER_KEY) $(CORPUS_KEYS) $(OUT_KEY) $(ARGS)
# `compare` reads the corpus if it has candidates, and outputs if not.
HAS_CANDIDATES = $(TOKENIZERS)$(findstring compare.tokenizers=,$(ARGS))
COMPARE_KEYS = $(if $(TOKENIZERS),"compare.tokenizers=[$$TOKENIZERS]") $(if $(HAS_CANDIDATES),$(CORPUS_KEYS),$(OUT_KEY))
# The commands that look after snapshots work on OUT, or on a pack if only that is given.
PACK_KEY = $(if $(PACKED_IS_GIVEN),"pack.dir=$$PACKED")
FOLDER_KEYS = $(if $(and $(OUT_IS_DEFAULT),$(PACKED_IS_GIVEN)$(findstring pack.dir=,$(ARGS))),,$(OUT_KEY)) $(PACK_KEY)
SOURCE_KEYS = $(if $(MIX),--config-dir "$$(dirname -- "$$MIX")" --config-name "$$(basename -- "$$MIX")",$(if $(findstring mix.sources.,$(ARGS)),,$(OUT_KEY)))
# A bucket needs the s3 extra.
READY = $(VENV)/.installed $(if $(findstring s3://,$(CORPUS) $(BLOCKLIST) $(OUT) $(PACKED) $(MEGATRON) $(SELECTION) $(ARGS)),$(VENV)/.s3)

.DEFAULT_GOAL := help
.PHONY: help run refresh validate train tokenize stats plan history rollback verify gc pin unpin purge show compare \
	submit ray select pack export test test-quick test-beside test-slow test-lowest test-newest test-heavy lint bench docs clean

help: ## List the targets and their variables
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-11s %s\n", $$1, $$2}' $(MAKEFILE_LIST)
	@printf '\n  %s\n' 'TOKENIZER=  a preset, a folder, a file or a model on the Hub (default: whitespace-32k)'
	@printf '  %s\n' 'CORPUS=     a file, folder, glob or URL (default: the standard library of Python, as a sample)' \
		'TOKENIZERS= the tokenizers for compare, with commas between them' \
		'BLOCKLIST=  a file with the record ids to leave out, one on each line' \
		'OUT=        the output folder (default: out)' \
		'PACKED=     the folder of a pack, which verify, gc, pin, unpin and show then work on' \
		'MEGATRON=   the folder that export writes (default: megatron)' \
		'SELECTION=  a folder in which select lists the documents that it leaves out' \
		'MIX=        a config file with a mix for select, pack and export, such as scripts/mix.yaml' \
		'ARGS=       further keys, such as ARGS="workers=4 encode.bos=true"'

run: $(READY) ## Validate TOKENIZER, tokenize CORPUS into OUT, and show statistics
	@$(BIN)/tokenmill run $(KEYS)

refresh: run ## The same as run: on an existing OUT, it tokenizes only what has changed

validate: $(READY) ## Check TOKENIZER for defects
	@$(BIN)/tokenmill validate $(TOKENIZER_KEY) $(ARGS)

train: $(READY) ## Learn a vocabulary from CORPUS, and save the tokenizer in OUT/tokenizer
	@$(BIN)/tokenmill train $(KEYS)

tokenize: $(READY) ## Do what run does, without showing the statistics
	@$(BIN)/tokenmill tokenize $(KEYS)

plan: $(READY) ## Say which input files a run would tokenize, and write nothing
	@$(BIN)/tokenmill plan $(KEYS)

stats: $(READY) ## Print the statistics of OUT, and write its report.html
	@$(BIN)/tokenmill stats $(OUT_KEY) $(ARGS)

history: $(READY) ## List the earlier runs of OUT, with their figures
	@$(BIN)/tokenmill history $(OUT_KEY) $(ARGS)

rollback: $(READY) ## Publish an earlier snapshot of OUT again, as in ARGS=snapshot=5
	@$(BIN)/tokenmill rollback $(OUT_KEY) $(if $(BLOCKLIST),"corpus.blocklist=$$BLOCKLIST") $(ARGS)

verify: $(READY) ## Check OUT or PACKED for damage
	@$(BIN)/tokenmill verify $(FOLDER_KEYS) $(ARGS)

gc: $(READY) ## Delete old snapshots of OUT or PACKED
	@$(BIN)/tokenmill gc $(FOLDER_KEYS) $(ARGS)

pin: $(READY) ## Protect the current snapshot of OUT or PACKED from gc (or another, with ARGS=snapshot=N)
	@$(BIN)/tokenmill pin $(FOLDER_KEYS) $(ARGS)

unpin: $(READY) ## Allow gc to delete a pinned snapshot again
	@$(BIN)/tokenmill unpin $(FOLDER_KEYS) $(ARGS)

purge: $(READY) ## Remove from OUT, for good, the documents whose record ids are in BLOCKLIST
	@$(BIN)/tokenmill purge $(KEYS)

show: $(READY) ## Print documents of OUT token by token; choose them in ARGS, as in ARGS=show.id=ID
	@$(BIN)/tokenmill show $(FOLDER_KEYS) $(ARGS)

compare: $(READY) ## Compare TOKENIZERS on a sample of CORPUS; without TOKENIZERS, compare the outputs inside OUT
	@$(BIN)/tokenmill compare $(COMPARE_KEYS) $(ARGS)

submit: $(READY) $(VENV)/.slurm ## Do what run does, as a Slurm job array
	@$(BIN)/tokenmill run executor=slurm $(KEYS)

ray: $(READY) $(VENV)/.ray ## Do what run does, on a Ray cluster that is already running
	@$(BIN)/tokenmill run executor=ray $(KEYS)

select: $(READY) ## Say which documents of OUT or MIX pack and export would take
	@$(BIN)/tokenmill select $(SOURCE_KEYS) $(if $(SELECTION),"select.dir=$$SELECTION") $(ARGS)

pack: $(READY) ## Pack the documents of OUT or MIX into training sequences, in PACKED (default: packed)
	@$(BIN)/tokenmill pack $(SOURCE_KEYS) "pack.dir=$$PACKED" $(ARGS)

export: $(READY) ## Write OUT or MIX as Megatron's files (or another trainer's, with ARGS=export.format=NAME)
	@$(BIN)/tokenmill export $(SOURCE_KEYS) "export.dir=$$MEGATRON" $(ARGS)

test: $(VENV)/.dev $(ORACLE)/.installed $(ORACLE4)/.installed ## Run the tests
	$(BIN)/pytest -n 4 --dist loadgroup $(ARGS)

test-quick: $(VENV)/.dev ## Run the quick tests only, for use while editing
	TOKENMILL_QUICK_TESTS=1 $(BIN)/pytest -n auto --dist loadgroup -r fE \
		-m 'not long and not slow and not heavy and not lowest' $(ARGS)

test-beside: $(ORACLE)/.installed $(ORACLE4)/.installed ## Run the tokenizer tests in environments that also have transformers
	$(ORACLE)/bin/pytest -n 4 --dist loadgroup tests/tokenizer tests/validation tests/encode tests/write/test_fim.py \
		tests/commands/test_show.py --ignore tests/tokenizer/test_versions.py --ignore tests/tokenizer/test_extension.py \
		-m 'not heavy and not lowest' $(ARGS)
	@# The slow cases of this file load large tokenizers many times, and 0.23 is slow to load them.
	$(ORACLE)/bin/pytest -n 4 tests/tokenizer/test_extension.py $(ARGS)

test-slow: $(VENV)/.dev $(ORACLE)/.installed $(ORACLE4)/.installed ## Run the slow tests, which try many crashes, tokenizers and servers
	$(BIN)/pytest -n 4 --dist loadgroup -m slow $(ARGS)

test-lowest: $(VENV)/.dev $(LOWEST)/.installed ## Run the commands with the oldest allowed versions of the dependencies
	$(BIN)/pytest -m lowest $(ARGS)

test-newest: $(NEWEST)/.installed ## Run the quick tests, and those of the command line, on Python 3.14
	TOKENMILL_QUICK_TESTS=1 $(NEWEST)/bin/pytest -n auto --dist loadgroup -r fE --ignore tests/cli $(ARGS)
	$(NEWEST)/bin/pytest -n auto --dist loadgroup tests/cli $(ARGS)

test-heavy: $(VENV)/.dev $(AXOLOTL)/.installed $(LLAMAFACTORY)/.installed $(HEAVY)/.installed ## Check against the trainers' own code (a large download)
	$(BIN)/pytest -m heavy $(ARGS)

lint: $(VENV)/.dev ## Run ruff, mypy and the check of imports between packages
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev $(ORACLE)/.installed ## Time tokenmill and similar tools on CORPUS and PROSE (see docs/performance.md)
	$(BIN)/python scripts/bench/bench.py --corpus "$$CORPUS" --prose "$$PROSE" \
		--oracle $(ORACLE)/bin/python --tokenizers ../shared/recent-tokenizers ../shared/real-tokenizers $(ARGS)

docs: $(VENV)/.installed ## Regenerate docs/configuration.md and docs/rules.md
	$(BIN)/python -m pipeline.config.page > docs/configuration.md
	$(BIN)/python -m pipeline.validation.page > docs/rules.md

clean: ## Remove environments and caches; never a corpus or an output
	rm -rf .venv .venvs .mypy_cache .ruff_cache .pytest_cache .import_linter_cache .hypothesis
	find pipeline scripts tests -name __pycache__ -prune -exec rm -rf {} +

PIP = -m pip install --quiet --disable-pip-version-check

$(VENV)/.installed: pyproject.toml
	@echo "Installing tokenmill into $(VENV)" >&2
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/python $(PIP) --editable . >&2
	@touch $@

$(VENV)/.s3 $(VENV)/.slurm $(VENV)/.ray:  $(VENV)/.%: $(VENV)/.installed
	@$(BIN)/python $(PIP) --editable '.[$*]' >&2
	@touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/python $(PIP) --editable '.[dev,s3,slurm,ray]'
	@touch $@

# tokenmill beside transformers and our peers, and so with tokenizers 0.23.
$(ORACLE)/.installed: pyproject.toml
	$(PYTHON) -m venv $(ORACLE)
	$(ORACLE)/bin/python $(PIP) --editable '.[dev,s3,slurm]' 'transformers>=5,<6' sentencepiece protobuf tiktoken \
		mistral-common datatrove==0.10.1 orjson regex spacy 'xxhash<4'
	@touch $@

$(ORACLE4)/.installed:
	$(PYTHON) -m venv $(ORACLE4)
	$(ORACLE4)/bin/python $(PIP) 'transformers>=4.57,<5' jinja2
	@touch $@

$(LOWEST)/.installed: $(VENV)/.dev
	$(PYTHON) -m venv --clear $(LOWEST)
	$(BIN)/python scripts/lowest_versions.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/python $(PIP) --constraint $(LOWEST)/constraints.txt --editable '.[s3,slurm]'
	@touch $@

$(NEWEST)/.installed: pyproject.toml
	$(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python $(PIP) --editable '.[dev,s3]'
	@touch $@

$(HEAVY)/.installed: pyproject.toml
	$(PYTHON) -m venv $(HEAVY)
	$(HEAVY)/bin/python $(PIP) torch==2.13.0 ai2-olmo-core==3.0.0 # apart, or it would hold transformers back
	$(HEAVY)/bin/python $(PIP) --editable . megatron-core==0.16.1 transformers trl datatrove==0.10.1
	@touch $@

# These two pin an older `datasets` than ours, so each has an environment of its own, without tokenmill.
$(AXOLOTL)/.installed:
	@$(AXOLOTL_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12))' || \
		{ echo 'axolotl needs Python 3.12 or later. Name one, as in AXOLOTL_PYTHON=python3.13.' >&2; exit 1; }
	$(AXOLOTL_PYTHON) -m venv $(AXOLOTL)
	$(AXOLOTL)/bin/python $(PIP) axolotl==0.21.0
	@touch $@

$(LLAMAFACTORY)/.installed:
	$(PYTHON) -m venv $(LLAMAFACTORY)
	$(LLAMAFACTORY)/bin/python $(PIP) torch==2.14.1 llamafactory==0.9.5
	@touch $@
