BIN := .venv/bin
# uv provides the interpreter in .python-version, and applies the overrides in pyproject.toml.
UV := $(if $(shell command -v uv),uv,.uv/bin/uv)
APT = $(if $(filter 0,$(shell id -u)),,sudo --non-interactive) \
	env DEBIAN_FRONTEND=noninteractive apt-get -qq

.PHONY: demo test docs install chromium lint ops test-ops
.DELETE_ON_ERROR:

demo: install
	$(BIN)/occ4d demo

# Two processes fill two cores, so more threads would only wait for each other.
test: lint docs chromium
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

docs: install
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The leaderboard page's tests need it, and skip where it can't be installed. sudo never prompts.
chromium:
	@command -v chromium > /dev/null \
		|| { $(APT) update && $(APT) install --yes --no-install-recommends chromium; } \
		|| echo "Could not install Debian's chromium, so the browser tests will skip."

ops: install
	$(BIN)/python -m occ4d.build_ops

test-ops: ops
	$(BIN)/pytest tests/mmcv_ops

install: .venv/installed

# A failed build of mmcv's ops is shown and ignored, since everything runs without them.
.venv/installed: .python-version pyproject.toml setup.py | $(filter .uv/%,$(UV))
	$(BIN)/python --version 2> /dev/null | grep -qF "Python $$(cat .python-version)." \
		|| $(UV) venv --clear .venv
	$(UV) pip install --python .venv --editable '.[dev]'
	-$(BIN)/python -m occ4d.build_ops --if-gpu
	touch $@

# Outside the checkout, because pyenv's python3 fails in it if it lacks the .python-version.
.uv/bin/uv:
	cd / && python3 -m pip install --quiet --upgrade --target "$(CURDIR)/.uv" uv
