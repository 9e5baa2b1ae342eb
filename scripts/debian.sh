# shellcheck shell=bash
# Sourced by the set-up scripts, which define $tools and fail().

# Unpack Debian packages into a folder. Private package lists make this work without root.
unpack_debs() {
    local target=$1; shift
    command -v apt-get >/dev/null || fail "install these packages, then try again: $*"
    local apt=(-qq -o "Dir::State::Lists=$tools/apt/lists" -o "Dir::Cache=$tools/apt/cache"
        -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$tools/apt/lists/partial" "$tools/apt/cache/archives/partial" "$target"
    apt-get "${apt[@]}" update 2>/dev/null || true
    # apt adds what they depend on, unless the machine has it.
    apt-get "${apt[@]}" install -y --download-only --reinstall --no-install-recommends "$@" \
        >/dev/null || fail "could not download $*"
    for package in "$tools"/apt/cache/archives/*.deb; do dpkg -x "$package" "$target"; done
    rm -f "$tools"/apt/cache/archives/*.deb
}
