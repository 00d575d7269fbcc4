# Shared by .ci/run and .ci/matrix: makes throwaway environments with the package installed.
# Many tests start a process, and without bytecode each would compile TensorFlow again.
unset PYTHONDONTWRITEBYTECODE
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -m venv "$work/tools"
"$work/tools/bin/pip" install --quiet uv
uv="$work/tools/bin/uv"

# An interpreter of this version: from pyenv, from PATH, from conda-forge, or else left to uv to fetch.
find_python() {
  local candidate
  for candidate in "${PYENV_ROOT:-$HOME/.pyenv}"/versions/"$1".*/bin/python "python$1"; do
    if "$candidate" -c "import ssl, sqlite3, bz2" 2>/dev/null; then command -v "$candidate"; return; fi
  done
  if command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$work/python$1" --channel conda-forge "python=$1" >&2
    echo "$work/python$1/bin/python"
  else
    echo "$1"
  fi
}

install() {
  "$uv" pip install --quiet --python "$work/$1/bin/python" "${@:2}"
}

# make_environment NAME PYTHON_VERSION REQUIREMENT...
make_environment() {
  "$uv" venv --quiet --python "$(find_python "$2")" "$work/$1"
  install "$1" ".[cpu,test]" "${@:3}"
}
