# Sourced by the scripts in this folder.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD
torch=torch==2.13.0
export OPENBLAS_NUM_THREADS=1
# Container images often set this, and each of the many processes would then compile its imports.
unset PYTHONDONTWRITEBYTECODE

# The tests that depend most on the operating system.
system_tests=(tests/test_system.py tests/runtime/test_{session,state}.py tests/cpu/test_cache.py
  tests/formats/graph_file/test_storage.py tests/formats/test_home_folder.py
  tests/tools/test_golden_forms.py tests/deploy/test_c_library.py)

step() { printf '\n==== %d:%02d  %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"; }

apt_install() {
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    -o Dpkg::Options::=--force-unsafe-io "$@" > /dev/null
}

# Sets `short` to "yes" or to nothing.
read_options() {
  case "$*" in
    "") short= ;;
    --short) short=yes ;;
    *) echo "usage: $0 [--short]" >&2 && exit 2 ;;
  esac
}

# install_variant NAME [CMAKE_VARIABLE=VALUE...] builds xgraph into build/NAME/site, and has Python
# use that.
install_variant() {
  local folder=$root/build/$1 variables=(XGRAPH_WERROR=ON "${@:2}")
  rm -rf "$folder/site"
  SKBUILD_BUILD_DIR=$folder/cmake python -m pip install --quiet --no-deps --no-build-isolation \
    --target "$folder/site" -C install.strip=false "${variables[@]/#/-Ccmake.define.}" .
  # The safe path keeps the checkout, and any extension in it, from coming first.
  export PYTHONPATH=$folder/site:$root/tests/support:$root/tests/scripts:$root/.ci
  export PYTHONSAFEPATH=1
}

# foreign_python NAME CONDA_PLATFORM SITE_PACKAGES WHEEL_PLATFORM... puts another system's Python in
# build/NAME/python, with pytest and what xgraph needs.
foreign_python() {
  local folder=$root/build/$1/python platforms=("${@:4}") needs
  [ ! -d "$folder" ] || return 0
  micromamba create -y -q -p "$folder" --platform "$2" -c conda-forge python=3.11
  mapfile -t needs < <(python -c "import tomllib
print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')")
  python -m pip install --quiet --upgrade --target "$folder/$3" --python-version 3.11 \
    "${platforms[@]/#/--platform=}" --only-binary :all: "${needs[@]}" colorama pytest
}

# expect_refusal MESSAGE CMAKE_VARIABLE=VALUE... checks that such a build stops with that message.
expect_refusal() {
  local variables=("${@:2}") log
  log=$(cmake --fresh -S native -B "build/refused/$$" "${variables[@]/#/-D}" 2>&1) && return 1
  tr -s ' \n' ' ' <<< "$log" | grep -F "$1" > /dev/null || { echo "$log" && return 1; }
}
