# Prepares the shell in which a cluster file runs `ray start`. Jobs and workers inherit all of it.
. "$HOME/orch/venv/bin/activate"
ulimit -n "$(ulimit -Hn)"

# The launcher would limit every process to one thread.
unset OMP_NUM_THREADS

# By default, Ray refuses a node whose Python differs from the head's even in its patch version.
export RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor

# A web proxy is for downloads, and cannot reach the cluster's own addresses.
if [ "${no_proxy:-${NO_PROXY:-}}" != "*" ]; then
  no_proxy="$(echo ${no_proxy:-${NO_PROXY:-}} 127.0.0.1 localhost ${RAY_HEAD_IP:-} $(hostname -I 2>/dev/null) | tr ' ' ,)"
  export no_proxy NO_PROXY="$no_proxy"
fi

# A socket's path has at most 107 bytes, and Ray adds over 70 to its temporary folder's.
if [ "$(printf %s "${TMPDIR:-}" | wc -c)" -gt 28 ]; then
  export TMPDIR=/tmp
fi
