# Sourced by the other scripts. `use_environment EXTRAS` creates .venv if needed, installs the project there with
# those extras (again whenever pyproject.toml has changed), and puts it first on PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
    local extras=${1:-}
    local stamp="$root/.venv/installed-$extras"
    [ -x "$root/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv" || return
    export PATH="$root/.venv/bin:$PATH"
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing fastlt${extras:+[$extras]} into .venv" >&2
        python -m pip install --quiet --editable "$root${extras:+[$extras]}" >&2 || return
        cp "$root/pyproject.toml" "$stamp"
    fi
}
