"""Runs test code in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap


def run_python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )


def run_without_interpreter(script, *arguments):
    """The output of a script that compiles Triton kernels."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run(
        [sys.executable, script, *arguments], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def output_of(code, **environment):
    process = run_python(code, **environment)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()
