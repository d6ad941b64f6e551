#!/usr/bin/env bash
# Installs what a task needs and this machine lacks. With nothing missing it needs no network.
#
#     setup.sh build [auto|pypi|0] [auto|0]    the compiler and libraries; CUDA as in find-cuda.sh; Vulkan
#     setup.sh TASK                            what that task needs beyond those
set -euo pipefail
cd "$(dirname "$0")"

cache=${XDG_CACHE_HOME:-$HOME/.cache}/pagoda
missing=()
apt_is_fresh=false

say() {
    echo "set-up: $*" >&2
}

fail() {
    say "$@"
    exit 1
}

# want PACKAGE CHECK...: notes the apt package as missing unless the check succeeds.
want() {
    "${@:2}" >/dev/null 2>&1 || missing+=("$1")
}

install_missing() {
    ((${#missing[@]} > 0)) || return 0
    command -v apt-get >/dev/null ||
        fail "install this system's equivalents of these Debian packages: ${missing[*]}"
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    if ((EUID != 0)); then
        command -v sudo >/dev/null || fail "as root, run: apt-get install ${missing[*]}"
        apt=(sudo "${apt[@]}")
    fi
    say "installing ${missing[*]}"
    # One broken source fails the update, although the others may hold all that is needed.
    $apt_is_fresh || "${apt[@]}" update || say "apt-get update failed; trying the lists at hand"
    apt_is_fresh=true
    "${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >/dev/null
    missing=()
}

set_up_libraries() {
    want gcc command -v cc
    want libc6-dev test -e /usr/include/stdio.h
    want ca-certificates test -e /etc/ssl/certs/ca-certificates.crt
    want curl command -v curl
    want pkg-config command -v pkg-config
    install_missing

    want libuv1-dev pkg-config libuv
    want libmicrohttpd-dev pkg-config libmicrohttpd
    want libjansson-dev pkg-config jansson
    want libyaml-dev pkg-config yaml-0.1
    want libpcre2-dev pkg-config libpcre2-8
    want libutf8proc-dev pkg-config libutf8proc
    want libcurl4-gnutls-dev pkg-config libcurl
    want libgnutls28-dev pkg-config gnutls
    want libsqlite3-dev pkg-config sqlite3
    want libpq-dev pkg-config libpq
    want libpng-dev pkg-config libpng
    want libjpeg-dev pkg-config libjpeg
    want libwebp-dev pkg-config libwebp libwebpdemux
    want libgif-dev test -e /usr/include/gif_lib.h # Not every system gives it a pkg-config file.
    want libjs-marked test -e "${MARKED:-/usr/share/javascript/marked/marked.min.js}"
    want node-dompurify test -e "${DOMPURIFY:-/usr/share/nodejs/dompurify/dist/purify.js}"
    install_missing
}

install_cuda_from_pypi() {
    want python3-pip python3 -m pip --version
    install_missing
    say "installing NVIDIA's compiler and cuBLAS from PyPI into $cache/cuda (1 GB)"
    # Moved into place when whole, so that an interrupted install is never taken for a toolkit.
    rm -rf "$cache/cuda" "$cache/cuda.incomplete"
    PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --no-deps \
        --target "$cache/cuda.incomplete" --requirement requirements/cuda.txt
    mv "$cache/cuda.incomplete" "$cache/cuda"
}

set_up_cuda() {
    if [[ $1 == 0 ]]; then
        return
    fi
    if [[ -z $(./find-cuda.sh "$1") ]]; then
        if [[ $1 == auto ]] && ! nvidia-smi -L >/dev/null 2>&1; then
            say "found no NVIDIA driver and no CUDA 13 compiler: building the CPU backend alone"
            return
        fi
        install_cuda_from_pypi
    fi
    want g++ command -v g++
    install_missing
}

# The program is whole without Vulkan, so a system that cannot install these goes on.
set_up_vulkan() {
    [[ $1 == auto && -z $(./find-vulkan.sh) ]] || return 0
    (missing=(glslc libvulkan-dev) && install_missing) || say "building without Vulkan"
}

# Debian 12's compiler, headers and lavapipe are older than cooperative matrices.
install_vulkan_from_conda() {
    command -v micromamba >/dev/null || fail "the Vulkan tests need micromamba, to reach conda-forge"
    say "installing a shader compiler, lavapipe and the validation layer into $cache/vulkan"
    micromamba create --yes --quiet --prefix "$cache/vulkan" --channel conda-forge \
        --file requirements/vulkan.txt
}

# install_python NAME: installs requirements/NAME.txt into the environment that all tasks share.
install_python() {
    if [[ ! -x $cache/venv/bin/pip ]]; then
        want python3-venv python3 -c 'import ensurepip'
        install_missing
        python3 -m venv "$cache/venv"
    fi
    local pip=("$cache/venv/bin/pip" install --quiet --requirement "requirements/$1.txt")
    if ! "${pip[@]}" --no-index 2>/dev/null; then
        say "installing the Python packages of deploy/requirements/$1.txt into $cache/venv"
        "${pip[@]}"
    fi
}

# Installing it would also start it, as a service that listens on every address.
unpack_prometheus() {
    say "unpacking Debian's Prometheus into $cache/prometheus"
    local folder=$cache/prometheus.incomplete
    mkdir -p "$folder"
    # Since Debian 13, promtool is a package of its own.
    (cd "$folder" && apt-get -qq download '~n^prometheus$ | ~n^promtool$' &&
        printf '%s\n' ./*.deb | xargs -I {} dpkg-deb --extract {} . && rm ./*.deb)
    mv "$folder" "$cache/prometheus"
}

case ${1-} in
    build)
        set_up_libraries
        set_up_cuda "${2:-auto}"
        set_up_vulkan "${3:-auto}"
        ;;
    vulkan)
        [[ -e $cache/vulkan/lib/libVkLayer_khronos_validation.so ]] || install_vulkan_from_conda
        ;;
    test)
        want libcriterion-dev pkg-config criterion
        install_missing
        install_python test
        ;;
    lint)
        want libcriterion-dev pkg-config criterion
        want clang-format-14 command -v clang-format-14
        want clang-tidy-14 command -v clang-tidy-14
        want shellcheck command -v shellcheck
        install_missing
        install_python lint
        ;;
    deb)
        want dpkg-dev command -v dpkg-shlibdeps
        install_missing
        ;;
    postgres)
        want postgresql compgen -G '/usr/lib/postgresql/*/bin/initdb'
        install_missing
        ;;
    deploy)
        want chromium command -v chromium
        want mandoc command -v mandoc
        want systemd command -v systemd-analyze
        install_missing
        [[ -d $cache/prometheus ]] || unpack_prometheus
        install_python deploy
        ;;
    fuzz)
        want clang command -v clang
        install_missing
        want libclang-rt-dev compgen -G "$(clang -print-runtime-dir)/libclang_rt.fuzzer*"
        install_missing
        ;;
    bench | clients)
        install_python "$1"
        ;;
    *)
        fail "usage: setup.sh build [auto|pypi|0] | test | clients | lint | bench | deb | postgres | deploy | vulkan | fuzz"
        ;;
esac
