"""Check that `ncd demo` and the built-in solvers work outside the checkout: `make install-check`.

It installs the last commit twice: from a wheel and from a git URL.
"""

import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import click

_ROOT = Path(__file__).resolve().parent.parent


def _run_command(*command: object, cwd: Path) -> str:
    return subprocess.check_output([str(argument) for argument in command], cwd=cwd, text=True)


def _check_installation(requirement: str, directory: Path, fresh: bool, scale: float) -> None:
    venv.create(directory / "env", with_pip=True)
    python, pip, ncd = (directory / "env" / "bin" / name for name in ("python", "pip", "ncd"))
    _run_command(pip, "install", "--quiet", *([] if fresh else ["--no-deps"]), requirement, cwd=directory)
    if not fresh:  # a .pth entry exposes this environment's libraries, but not its editable install's import hook
        (site_packages,) = (directory / "env").glob("lib/python*/site-packages")
        (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    module_path = _run_command(python, "-c", "import ncd; print(ncd.__file__)", cwd=directory)
    if not module_path.startswith(str(directory)):
        raise click.ClickException(f"ncd was imported from {module_path.strip()}, not {directory}. Unset PYTHONPATH.")
    click.echo(_run_command(ncd, "demo", "--scale", scale, cwd=directory))
    if "data:image/png" not in (directory / "demo" / "report.html").read_text():
        raise click.ClickException(f"demo/report.html from {requirement} has no embedded PNG images.")
    _run_command(python, "-c", "import ncd; ncd.load('builtin:raven'); ncd.load('builtin:pgm')", cwd=directory)


@click.command("check-install", help=__doc__)
@click.option("--fresh", is_flag=True, help="Install the dependencies (6 GB) instead of reusing this environment's.")
@click.option("--scale", type=float, default=0.005, show_default=True, help="The --scale of `ncd demo`.")
def run_install_check_command(fresh: bool, scale: float) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        scratch = Path(temporary_directory).resolve()
        _run_command("git", "clone", "--quiet", _ROOT, "source", cwd=scratch)
        _run_command(sys.executable, "-m", "build", "--wheel", "--outdir", scratch, "source", cwd=scratch)
        (wheel,) = scratch.glob("*.whl")
        for label, requirement in (("wheel", str(wheel)), ("git", f"git+{_ROOT.as_uri()}")):
            _check_installation(requirement, scratch / label, fresh, scale)
            click.echo(f"Installed from the {label}: ok")


if __name__ == "__main__":
    run_install_check_command()
