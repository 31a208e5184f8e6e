"""The regression scripts in `cases` under FSODBENCH_SHARED pass against the installed command line."""

import os
import subprocess
import sys
import sysconfig

import pytest

TIMEOUT_S = 300


@pytest.mark.slow
def test_case_scripts_exit_with_status_0(get_shared_path, subtests, tmp_path):
    scripts = sorted(get_shared_path("cases").absolute().glob("*.py"))
    assert scripts
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    for script in scripts:
        with subtests.test(script.stem):
            process = subprocess.run(
                [sys.executable, script],
                cwd=tmp_path,
                env=os.environ | {"PATH": search_path},
                capture_output=True,
                text=True,
                timeout=TIMEOUT_S,
            )
            assert process.returncode == 0, process.stdout + process.stderr
