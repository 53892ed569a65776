"""The text files that a run writes about itself."""

import subprocess
from pathlib import Path

from support import QUICK


def test_the_git_hash_is_recorded_if_there_is_one(cli, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(Path.cwd().parent))
    cli(QUICK)
    assert "git_hash" not in Path("work/args.txt").read_text()
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run(
        [*git, "commit", "-q", "--allow-empty", "--no-gpg-sign", "-m", "Start"], check=True
    )
    cli(QUICK)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)
    assert f"git_hash: {commit}" in Path("work/args.txt").read_text()
