"""Names from files, arguments and other clients cannot steer the terminal, or a shell that is given our advice."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import replay_core as rc
from replay_core.cli import main

NAME = "note\x1b[31m\u202e\nforged"
STEPS = {"obs": np.arange(4.0), "action": np.ones(4), "reward": np.ones(4), "timeouts": np.zeros(4)}


def printed_by(capsys, *arguments):
    main(list(arguments))
    return "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "command",
    [
        "inspect steps.npz",
        "inspect steps.npz --field extras/x=NAME",
        "inspect rows.npz",
        "inspect uneven.npz",
        "inspect NAME.npz",
        "inspect steps.npz NAME",
        "load @ t steps.npz --item transitions",
        "load @ full rows.npz",
        "info @",
        "export @ full NAME.npz",
        "checkpoint @",
        "serve --check --max-size 1 --checkpoint-dir NAME",
    ],
)
def test_names_are_printed_escaped(capsys, command):
    np.savez("steps.npz", **STEPS, **{NAME: np.ones(4)})
    np.savez("rows.npz", **{NAME: np.ones(4)})
    np.savez("uneven.npz", x=np.ones(3), **{NAME: np.ones(4)})
    tables = [rc.Table("t", 9), rc.Table("full", 9)]
    with rc.Server(tables, checkpoint_dir=NAME) as server, rc.connect(server.address) as client:
        client.insert("full", {NAME: np.ones((1, 2))})
        words = [word.replace("NAME", NAME).replace("@", server.address) for word in command.split()]
        printed = printed_by(capsys, *words)
    assert r"note\x1b[31m\u202e\nforged" in printed
    assert all(line.isprintable() for line in printed.split("\n"))


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("name", ["plain", "two words", "it's; echo $HOME", '}"\\', NAME])
def test_a_suggested_flag_is_one_word_of_a_shell(capsys, name):
    other = {f"{name}/terminals": np.arange(4) == 1}
    np.savez("steps.npz", **STEPS, **other)
    (flag,) = re.findall(r"leave it out with (--field .*)", printed_by(capsys, "inspect", "steps.npz"))
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {flag}"]).decode().split("\0")
    assert words == ["--field", f"ignore={name}/terminals", ""]
