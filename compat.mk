# The released client against today's server, and the reverse. It needs the release's commit, so a full clone.
RELEASE := b691aa0
RELEASED_TREE := build/released-$(RELEASE)

.PHONY: compat

compat: $(VENV)/dev-installed $(RELEASED_TREE)
	SERVER_TREE=$(RELEASED_TREE) $(BIN)/python -m pytest -q tests/compat/two_versions.py tests/compat/older_server.py
	SERVER_TREE=. $(BIN)/python -m pytest -q --confcutdir=tests/compat -o pythonpath="$(RELEASED_TREE) ." tests/compat/two_versions.py tests/compat/older_client.py

$(RELEASED_TREE):
	mkdir -p $@.partial
	git archive --output=$@.tar $(RELEASE) replay_core adapters
	tar -xf $@.tar -C $@.partial
	rm $@.tar
	mv $@.partial $@
