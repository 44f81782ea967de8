"""The example, the manual's code, the benchmark and the stub."""

import ast
import importlib.util
import inspect
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tutti
from ranks import CHECKOUT, LIMIT

EXAMPLE = CHECKOUT / "examples/kmeans.py"
MANUAL, README = (
    re.search(r"```python\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)[1]
    for page in ("docs/python.md", "README.md")
)


def output_of(*command, status=0):
    result = subprocess.run(
        ["timeout", "-k5", str(LIMIT), *command],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def mpirun(size, *arguments, flags=()):
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", *flags, "-np", str(size)]
    return output_of(*launcher, sys.executable, *arguments)


def test_the_example_finds_the_same_centres_alone_and_after_losing_a_rank():
    ranks, centres = output_of(sys.executable, EXAMPLE).split(" ranks found ")
    assert ranks == "1"
    assert [[round(x) for x in one] for one in ast.literal_eval(centres)] == [
        [0, 0],
        [6, 1],
        [2, 7],
    ]
    output = mpirun(4, EXAMPLE, "--kill", "0", flags=["--enable-recovery"])
    assert f"3 ranks found {centres}" in output


def test_the_manuals_code():
    assert mpirun(3, "-c", MANUAL) == "1.0 3.0\n"
    assert mpirun(3, "-c", README) == "[1. 1. 1. 1.]\n"


def test_ctrl_c_ends_a_connect_through_the_launcher():
    code = f"""if True:
        import os, signal, time, tutti
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
            time.sleep({2 * LIMIT})
        try:
            signal.alarm(2)
            tutti.Communicator.from_environment()
        except KeyboardInterrupt:
            raise SystemExit({signal.SIGINT})"""
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"]
    output_of(*launcher, sys.executable, "-c", code, status=signal.SIGINT)


@pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="needs mpi4py")
def test_the_benchmark_checks_and_times_every_call():
    options = ["--bytes", "8", "40000", "--rounds", "1", "--seconds", "0"]
    rows = mpirun(3, CHECKOUT / "benchmarks/python_calls.py", *options).splitlines()[2:]
    assert len(rows) == 14 and all(float(row.split()[2]) > 0 for row in rows)


def test_the_stub_has_each_method_with_its_docstring_and_keywords(alone):
    stub = ast.parse(Path(tutti.__file__).with_name("_native.pyi").read_text())
    for kind in (node for node in stub.body if isinstance(node, ast.ClassDef)):
        methods = {node.name: node for node in kind.body if isinstance(node, ast.FunctionDef)}
        for name, _ in inspect.getmembers(getattr(tutti, kind.name)):
            assert name.startswith("_") or ast.get_docstring(methods[name]), name

    # With a wrong name, the call would be a TypeError.
    alone.close()
    for name, method in methods.items():
        arguments = method.args.args + method.args.kwonlyargs
        keywords = {one.arg: object() for one in arguments if one.arg != "self"}
        if keywords and not name.startswith("_"):
            with pytest.raises(tutti.Error):
                getattr(alone, name)(**keywords)


@pytest.mark.skipif(not importlib.util.find_spec("mypy"), reason="needs mypy")
def test_a_type_checker_accepts_the_examples_and_finds_mistakes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mistakes = ['comm.allreduce(array, op="mean")', "comm.allreduce([1])", "comm.rank + ''"]
    Path("manual.py").write_text(MANUAL + "comm.send(b'', 0)\n" + "\n".join(mistakes))
    # For earlier versions, NumPy's own stubs take only a fixed list of buffers.
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-version=3.12"]
    output = output_of(*mypy, "manual.py", EXAMPLE, status=1)
    first = MANUAL.count("\n") + 2
    expected = [f"manual.py:{first + index}" for index in range(len(mistakes))]
    assert re.findall(r"^(.*): error", output, re.MULTILINE) == expected, output
