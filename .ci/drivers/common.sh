# What the scripts of this folder share. Each sets up a driver or a platform in a folder of its own, outside the
# checkout, and then runs a command on it. None installs anything on the system. Delete the folder to start afresh.
set -euo pipefail
drivers=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(dirname "$(dirname "$drivers")")
prefix=$(realpath -m "${GLINFER_CI_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/glinfer-ci}/$(basename "$0")")

# need PROGRAM CURE
need() {
    command -v "$1" >/dev/null || { echo "$0 needs $1 on the path: $2" >&2; exit 1; }
}

# Calls the script's `set_up` in an empty $prefix, unless the same code has run to its end there before.
# The folder stays locked until `unlock`, or until the script ends.
set_up_once() {
    local recipe
    recipe=$(declare -f set_up | cat - "$drivers/common.sh" | sha256sum)
    mkdir -p "$(dirname "$prefix")"
    exec 9>"$prefix.lock"
    flock 9
    if [ "$(cat "$prefix/complete" 2>/dev/null)" != "$recipe" ]; then
        echo "setting up $prefix" >&2
        rm -rf "$prefix"
        mkdir "$prefix"
        (cd "$prefix"; set_up) >&2 9>&-
        echo "$recipe" >"$prefix/complete"
    fi
}

unlock() {
    exec 9>&-
}

# conda_create FOLDER ARGUMENT...
conda_create() {
    need micromamba "it installs programs from conda-forge, and is itself a package there"
    micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$prefix/$1" "${@:2}"
}

debian_release() {
    (. /etc/os-release; echo "$VERSION_CODENAME")
}

# apt_sources TYPE ARCHITECTURE SUITE...
# Gives `own_apt` these suites of the machine's own Debian mirror. TYPE is deb or deb-src.
apt_sources() {
    local mirror suite
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $(debian_release)" | sed -n 1p)
    [ -n "$mirror" ] || { echo "$0 needs Debian, with its mirror among apt's sources" >&2; exit 1; }
    mkdir -p "$prefix"/apt/{lists,cache/archives}/partial
    touch "$prefix/apt/status"
    for suite in "${@:3}"; do
        echo "$1 [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
    done >"$prefix/apt/sources.list"
    apt_architecture=$2
    own_apt update --error-on=any
}

# apt-get, with its state in $prefix and no package counted as installed.
own_apt() {
    apt-get -qq -o Dir::Etc::sourcelist="$prefix/apt/sources.list" -o Dir::Etc::sourceparts=- \
        -o Dir::State::lists="$prefix/apt/lists" -o Dir::State::status="$prefix/apt/status" \
        -o Dir::Cache="$prefix/apt/cache" -o APT::Sandbox::User="$(id -un)" \
        -o APT::Architecture="$apt_architecture" -o APT::Architectures="$apt_architecture" "$@"
}

# unpack PACKAGE.deb..., into $prefix/root
unpack() {
    local package
    for package; do
        dpkg-deb --extract "$package" "$prefix/root"
        rm "$package"
    done
}

# install_checkout FOLDER PLATFORM PYTHON_VERSION
# Installs the checkout's distributions for another platform, from wheels alone, with what the tests and the README's
# example need. It takes uv, since pip would judge the requirements' markers by this machine.
install_checkout() (
    need uv 'pip install -e ".[dev]"'
    export UV_PYTHON_DOWNLOADS=never
    local wheels project
    wheels=$(mktemp -d)
    trap 'rm -rf "$wheels"' EXIT
    for project in "$root" "$root"/plugins/*/; do
        uv build --quiet --out-dir "$wheels" "$project"
    done
    uv pip install --quiet --target "$1" --python-platform "$2" --python-version "$3" --only-binary :all: \
        "$(echo "$wheels"/glinfer-*.whl)[gl,examples]" "$wheels"/glinfer_*.whl onnxruntime pytest
)
