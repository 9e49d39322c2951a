#!/bin/sh
# Create .venv with the Python in .python-version, unless it already has it. $PYTHON overrides the search.
set -eu
version=$(cat .python-version)

# Runs the interpreter, because a pyenv shim is on the PATH even when its version is not selected.
has_version() {
  [ "$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)" = "$version" ]
}

find_python() {
  for candidate in "python$version" python3 "$(uv python find --system "$version" 2>/dev/null)" \
    "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*[0-9]/bin/python; do
    if has_version "$candidate"; then
      echo "$candidate"
      return
    fi
  done
  echo "Python $version was not found: run 'uv python install $version' or 'pyenv install $version'," \
    "or pass PYTHON=/path/to/python$version to make." >&2
  return 1
}

if [ -n "${PYTHON:-}" ] && ! has_version "$PYTHON"; then
  echo "PYTHON=$PYTHON is not Python $version: pass a Python $version executable, or omit PYTHON." >&2
  exit 1
fi
if has_version .venv/bin/python; then
  [ -x .venv/bin/pip ] || .venv/bin/python -m ensurepip --default-pip  # uv creates environments without pip
  exit
fi
python=${PYTHON:-$(find_python)}
if [ -e .venv ]; then
  echo "Recreating .venv, which does not have Python $version." >&2
fi
"$python" -m venv --clear .venv
