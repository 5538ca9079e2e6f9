#!/usr/bin/env bash
# Windows' Python under Wine, in .venv-windows. `wine.sh setup` installs it with the package and
# its test dependencies. Any other arguments are Python's: `scripts/wine.sh -m emu_gen --help`.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
home=$root/.venv-windows
export WINEPREFIX=$home/wine WINEDEBUG=-all WINEPATH="Z:$home/python;Z:$home/python/Library/bin"
# Microsoft's own C runtime comes with this Python. A crash must not wait for Wine's debugger.
runtime=ucrtbase,msvcp140,vcruntime140,vcruntime140_1,concrt140,vcomp140
export WINEDLLOVERRIDES="propsys,$runtime=n,b;winedbg.exe="
export LC_ALL=C.UTF-8  # for file names on the host. Python's code page is still 1252
export KMP_AFFINITY=disabled  # Intel's OpenMP cannot read Wine's list of processors
unset PYTHONDONTWRITEBYTECODE  # pip compiles nothing here, so that only what is imported costs time

# With that runtime, Python starts only if its standard streams are pipes or a terminal.
windows_python() { wine "$home/python/python.exe" "$@" < <(:) 2>&1 | cat; }

if [ "${1:-}" != setup ]; then
    windows_python "$@"
    exit
fi

fail() { echo "make test-windows needs $1" >&2; exit 1; }
[ "$(uname -sm)" = "Linux x86_64" ] || fail "Linux on x86-64. On Windows, see the README."
command -v micromamba >/dev/null || fail "micromamba, which fetches Windows' Python."
if ! command -v wine >/dev/null || ! command -v x86_64-w64-mingw32-gcc >/dev/null; then
    packages="wine wine64 gcc-mingw-w64-x86-64-win32"
    [ "$(id -u)" = 0 ] && [ -f /etc/debian_version ] ||
        fail "Wine and MinGW. On Debian, run as root: apt-get install $packages"
    apt-get update -qq && apt-get install -y -qq --no-install-recommends $packages >/dev/null
fi

echo "Installing Windows' Python, torch and emu-gen. This takes 3 GB and a few minutes." >&2
if [ ! -f "$home/python/python.exe" ]; then
    micromamba create -y -q -p "$home/python" --platform win-64 -c conda-forge python=3.12
fi

# Wine 8 lacks two functions: Rust's standard library calls the first, and `platform` the second.
library() {
    x86_64-w64-mingw32-gcc -shared -x c -include windows.h - -o "$home/python/$1.dll" -ladvapi32
}
library bcryptprimitives <<'C'
BOOLEAN NTAPI SystemFunction036(PVOID, ULONG);
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) {
    return SystemFunction036(data, size);
}
C
library propsys <<'C'
__declspec(dllexport) HRESULT WINAPI VariantToString(void *value, PWSTR out, UINT size) {
    return E_NOTIMPL;
}
C
# It crashes in CopyFile2, which `shutil` can do without. And it reports success for a symbolic
# link that it has not made, where Windows refuses one to an ordinary user.
cat >"$home/python/Lib/site-packages/wine_gaps.py" <<'PYTHON'
import _winapi, os
del _winapi.CopyFile2
def symlink(*arguments, **options):
    raise OSError(0, "A required privilege is not held by the client", None, 1314)
os.symlink = symlink
PYTHON
echo "import wine_gaps" >"$home/python/Lib/site-packages/wine_gaps.pth"

wine reg add 'HKCU\Software\Wine' /v Version /d win10 /f >/dev/null 2>&1
windows_python -m ensurepip >/dev/null
cd "$root"
windows_python -m pip install --quiet --no-compile --no-warn-script-location \
    --disable-pip-version-check torch==2.11.0 -e ".[dev]"
