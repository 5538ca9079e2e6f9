@echo off
rem What `make demo`, `make install` and `make test` do, for cmd and PowerShell.
rem PYTHON chooses the interpreter, and TORCH gives pip's arguments for torch.
setlocal
cd /d "%~dp0.."
set "extra="
if "%~1"=="demo" set "extra=core"
if "%~1"=="install" set "extra=all"
if "%~1"=="test" set "extra=dev"
if not defined extra (
    echo Give one of demo, install and test. 1>&2
    exit /b 2
)
set "bin=.venv\Scripts"
if exist %bin%\pip.exe goto install

rem The `python` that comes with Windows only opens the Store, so the launcher is tried first.
set "recent=import sys; sys.exit(sys.version_info < (3, 11))"
py -c "%recent%" >nul 2>&1
if not errorlevel 1 if not defined PYTHON set "PYTHON=py"
if not defined PYTHON set "PYTHON=python"
"%PYTHON%" -c "%recent%"
if errorlevel 1 (
    echo emu-gen needs Python 3.11 or later. Install it, or set PYTHON. 1>&2
    exit /b 1
)
"%PYTHON%" -m venv .venv
if errorlevel 1 exit /b 1

:install
set "pip=%bin%\python -m pip install --quiet --disable-pip-version-check"
set "package=.[%extra%]"
if %extra%==core set "package=."
echo Installing emu-gen. The first time takes a few minutes. 1>&2
if defined TORCH %pip% --force-reinstall %TORCH%
if errorlevel 1 exit /b 1
%pip% -e %package%
if errorlevel 1 exit /b 1

if %extra%==core %bin%\emu-gen generate "a red triangle left of a blue circle" --model demo --seed 1
set "OMP_NUM_THREADS=1"
if %extra%==dev %bin%\python -m pytest -n auto --maxprocesses 4 --dist loadfile -m "not slow"
exit /b %errorlevel%
