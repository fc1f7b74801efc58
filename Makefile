PYTHON ?= python3.15
UV := .venv/bin/uv

.PHONY: demo docs lint quick test kafka chaos bench

demo: .venv/demo
	@.venv/bin/python -m testproject.demo

docs: .venv/tox
	.venv/bin/tox run -e docs

lint: .venv/tox
	.venv/bin/tox run -e lint

quick: .venv/tox
	.venv/bin/tox run -e tests -- -n 2 -m "not slow" -k "not (mariadb or mysql or pgbouncer)" $(ARGS)

test: .venv/tox
	.venv/bin/tox run $(ARGS)

kafka: .venv/servers
	@.venv/bin/python -m tests.servers

chaos: .venv/servers
	@.venv/bin/python -m tests.chaos $(ARGS)

bench: .venv/tox
	.venv/bin/tox run -e bench -- $(ARGS)

$(UV):
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet uv

.venv/demo: pyproject.toml | $(UV)
	$(UV) pip install --quiet --compile-bytecode --python .venv --editable .
	@touch $@

.venv/servers: pyproject.toml | $(UV)
	$(UV) pip install --quiet --compile-bytecode --python .venv --editable . --group servers
	@touch $@

.venv/tox: | $(UV)
	$(UV) pip install --quiet --compile-bytecode --python .venv tox tox-uv
	@touch $@
