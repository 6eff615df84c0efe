# dipy, cyvcf2 and pgenlib have no builds for a later Python.
VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
VENV ?= .venv
BIN := $(VENV)/bin
OUT ?= build/run
LAYERS := models workflows pipeline
# A CPU build of torch where pip's find-links folders hold one; otherwise pip's own choice.
TORCH_WHEEL ?= $(firstword $(wildcard $(addsuffix /torch-*+cpu-cp$(subst .,,$(VERSION))-*.whl,$(PIP_FIND_LINKS))))

.PHONY: install run test examples lint bench

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml .python-version
	@command -v $(PYTHON) >/dev/null || { echo "Install Python $(VERSION), or name it: make PYTHON=path" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH_WHEEL) -e '.[test]'
	touch $@

ifdef BIDS
TARGET ?= $(error Name the column to predict: make run BIDS=dir TARGET=column)
else
# The simulated scans are small, so fewer seeds do.
BIDS = build/simulated
TARGET = diagnosis
RUN_OPTIONS ?= --seeds 20000 --models auto cdmf --genotypes $(BIDS)/sourcedata/genotypes/genotypes.bed
run: build/simulated
endif

run: install
	@test -n "$(TARGET)"
	@# A scan that fails (status 65) fails alone: the others go on to the report.
	$(BIN)/brainbraid "$(BIDS)" "$(OUT)" participant $(RUN_OPTIONS); scans=$$?; \
	{ test $$scans = 0 || test $$scans = 65; } && \
	$(BIN)/brainbraid "$(BIDS)" "$(OUT)" group --target "$(TARGET)" $(RUN_OPTIONS) && exit $$scans

build/simulated: | install
	$(BIN)/brainbraid simulate $@

# mypy and import-linter cannot follow the editable install, so they get the package as links.
build/typing/brainbraid:
	mkdir -p $@
	for layer in $(LAYERS); do ln -s ../../../$$layer $@/$$layer; done

lint: install build/typing/brainbraid
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(addprefix -p brainbraid.,$(LAYERS))
	PYTHONPATH=build/typing $(BIN)/lint-imports --no-cache

test: lint
	$(BIN)/pytest -n 2 --dist loadfile -m "not examples"

# The tutorial from scans to predictions, and the Python examples that use its files.
examples: install
	$(BIN)/pytest -m examples

# One table. PARTS names modules of benchmarks/peers; a peer that is not installed is shown as absent.
bench: install
	$(BIN)/pip install --quiet -e '.[bench]'
	$(BIN)/python -m benchmarks peers $(PARTS)

# The image. docs/cluster.md describes the variables.
.PHONY: image sif lock descriptor
IMAGE ?= brainbraid
SIF ?= build/brainbraid.sif
BUILDER ?= $(if $(shell command -v docker),docker,buildah)
TORCH ?= $(if $(TORCH_WHEEL)$(PIP_EXTRA_INDEX_URL),cpu,cuda)
BUILD_ARGUMENTS := TORCH BASE_IMAGE FREESURFER_IMAGE FREESURFER_DIR PIP_INDEX_URL PIP_EXTRA_INDEX_URL
comma := ,

image:
	$(BUILDER) build --file containers/Dockerfile --tag $(IMAGE) $(BUILD_OPTIONS) \
	    $(foreach name,$(BUILD_ARGUMENTS),$(if $($(name)),--build-arg '$(name)=$($(name))')) \
	    $(if $(TORCH_WHEEL),--build-context wheels=$(dir $(TORCH_WHEEL))) \
	    $(if $(PIP_CERT),--secret id=certificates$(comma)src=$(PIP_CERT)) .

sif: image
	mkdir -p $(dir $(SIF)) && rm -f $(SIF).tar
	$(if $(filter buildah,$(BUILDER)),buildah push $(IMAGE) docker-archive:$(SIF).tar,$(BUILDER) save --output $(SIF).tar $(IMAGE))
	apptainer build --force $(SIF) docker-archive:$(SIF).tar
	rm $(SIF).tar

# Needs uv. Pins that still fit pyproject.toml are kept.
lock:
	uv pip compile --quiet --no-header --no-annotate --python-version $(VERSION) \
	    --python-platform x86_64-manylinux_2_36 --output-file containers/requirements.txt pyproject.toml

descriptor: install
	$(BIN)/python containers/descriptor.py > containers/boutiques.json
