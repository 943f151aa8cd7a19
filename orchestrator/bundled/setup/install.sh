#!/usr/bin/env bash
# Installs orch's libraries on one host of a cluster, into the virtual environment ~/orch/venv. `ray up` runs it.
#
#   install.sh PYTHON PIP_ARGUMENTS...        on the head
#   install.sh same-as-head PIP_ARGUMENTS...  on a worker
#
# Ray needs the same minor version of Python on every node. The head notes its version beside this file, and the
# launcher copies this folder from the head to each worker.
set -euo pipefail

venv="$HOME/orch/venv"
pin="$(dirname "$0")/head-python"
python="$1"
shift

fail() {
  echo "orch cannot be installed on $(hostname): $*" >&2
  exit 1
}

version_of() {
  "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null || true
}

is_worker=no
if [[ $python == same-as-head ]]; then
  is_worker=yes
  [[ -s $pin ]] || fail "the head has not noted its Python in $pin. Run \`ray up\` again."
  version="$(cat "$pin")"
  for python in "$venv/bin/python" "python$version" python3 ""; do
    [[ -n $python ]] || fail "the head has Python $version, and this host has no python$version. Install it."
    # An environment of the right version serves only if it is whole.
    if [[ $python == "$venv"/* ]] && ! "$python" -m pip --version >/dev/null 2>&1; then continue; fi
    [[ $(version_of "$python") != "$version" ]] || break
  done
else
  version="$(version_of "$python")"
  [[ -n $version ]] || fail "there is no $python. Install it, or name another Python in the cluster file."
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "$python is Python $version, and orch needs 3.11 or later. Install one, and name it in the cluster file."
  echo "$version" >"$pin"
fi

# Without Debian's python3-venv, a failed attempt leaves a folder that has a Python but no pip.
if [[ $(version_of "$venv/bin/python") != "$version" ]] || ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
  # Where the hosts share their homes, a worker must not replace the environment that the head is running from.
  if [[ $is_worker == yes && $(cat "$venv/head-name" 2>/dev/null || hostname) != "$(hostname)" ]]; then
    fail "it shares $venv with the head, but lacks the head's Python there. Install that at the same path."
  fi
  "$python" -m venv --clear "$venv" ||
    fail "$python cannot make a virtual environment. On Debian or Ubuntu: sudo apt install python$version-venv"
fi
[[ $is_worker == yes ]] || hostname >"$venv/head-name"
"$venv/bin/python" -m pip install --quiet "$@"
mkdir -p "$HOME/orch/data"

# `ray down` and `ray attach` look for `ray` on the PATH.
grep -qs orch/venv/bin "$HOME/.bashrc" || echo 'export PATH="$PATH:$HOME/orch/venv/bin"' >>"$HOME/.bashrc"
