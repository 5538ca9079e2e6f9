#!/bin/sh
# Sets up .venv with the package and one of its extras ("core" for none), or finds a browser or
# nginx. "cuda" and "cuda-newest" set up the environments of `make test-cuda` instead, and "page"
# the web page's checkers.
set -eu
cd "$(dirname "$0")/.."
case "$1" in cuda*) venv=.venv-$1 ;; *) venv=.venv ;; esac
pip="$venv/bin/python -m pip install --quiet --disable-pip-version-check"

is_debian_root() {
    [ "$(id -u)" = 0 ] && [ -f /etc/debian_version ] && ! grep -qi ubuntu /etc/os-release
}
apt_install() { apt-get update -qq && apt-get install -y -qq --no-install-recommends "$@"; }

if [ "$1" = page ]; then
    if ! command -v npm >/dev/null; then
        is_debian_root || { echo "make lint needs Node.js 18 or later, with npm." >&2; exit 1; }
        apt_install npm
    fi
    exec npm ci --no-audit --no-fund
fi

if [ "$1" = browser ]; then
    if command -v chromium || command -v chromium-browser || command -v google-chrome; then
        exit 0
    elif is_debian_root; then
        apt_install chromium
        exit
    fi
    exec .venv/bin/playwright install chromium
fi

if [ "$1" = nginx ]; then  # for the test of examples/nginx.conf
    (PATH="$PATH:/usr/sbin" && command -v nginx) && exit 0
    is_debian_root || { echo "The slow tests need nginx. Install it first." >&2; exit 1; }
    apt_install nginx
    exit
fi

if [ ! -x $venv/bin/pip ]; then
    for python in ${PYTHON:-python3 python3.13 python3.12 python3.11} ""; do
        [ -n "$python" ] || { echo "emu-gen needs Python 3.11 or later. Set PYTHON." >&2; exit 1; }
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    "$python" -m venv $venv
fi

if [ $venv != .venv ]; then
    echo "Installing torch's CUDA build, which takes 5 GB and a few minutes." >&2
    if [ "$1" = cuda ]; then torch="torch==2.11.0"; else torch=torch; fi  # 2.11 is the oldest
    exec $pip --upgrade "$torch" "numpy<2.4" "pytest>=9" hypothesis -e ".[diffusers,serve,train]"
fi

builds=https://pytorch.org/get-started/locally/
has_nvidia() { nvidia-smi -L 2>/dev/null | grep -q GPU; }
has_amd() {  # By its memory, since the driver also lists the small GPU inside many a CPU.
    [ -e /dev/kfd ] && cat /sys/class/drm/card*/device/mem_info_vram_total 2>/dev/null |
        awk '$1 >= 5 * 2^30 { found = 1 } END { exit !found }'
}
has_torch() { .venv/bin/python -m pip show --quiet torch 2>/dev/null; }
torch_sees_card() {
    .venv/bin/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null
}

if [ -z "${TORCH:-}" ] && ! has_nvidia && has_amd && ! torch_sees_card; then
    echo "Your AMD card needs torch's ROCm build: $builds" >&2
    if ! has_torch; then
        echo "Run again with TORCH set to the pip arguments that the page shows for ROCm." >&2
        echo "TORCH=torch goes on without the card." >&2
        exit 1
    fi
fi

# Torch goes first, so that the package's open range does not choose the build.
if [ -n "${TORCH:-}" ] || ! has_torch; then
    echo "Installing torch. This can take a few minutes." >&2
    if [ -n "${TORCH:-}" ]; then
        $pip --force-reinstall $TORCH
    elif has_nvidia; then
        $pip "torch>=2.11"  # on Linux, the usual build is the CUDA one
    else
        $pip "torch==2.13.0"  # the version that the tests run on
    fi
fi
if has_nvidia && ! torch_sees_card; then
    echo "This torch cannot use your GPU; the driver may be older than its CUDA. Update the" >&2
    echo "driver, or run again with TORCH set to the pip arguments for a build that suits it:" >&2
    echo "$builds" >&2
    exit 1
fi

echo "Installing emu-gen." >&2
if [ "$1" = core ]; then $pip -e .; else $pip -e ".[$1]"; fi
