# Sourced by the scripts in this folder.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD
torch=torch==2.13.0

step() { printf '\n==== %d:%02d  %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"; }

# install_variant NAME [PIP OPTION...] builds xgraph into build/NAME/site, and has Python use that.
install_variant() {
  local folder=$root/build/$1
  rm -rf "$folder/site"
  SKBUILD_BUILD_DIR=$folder/cmake python -m pip install --quiet --no-deps --no-build-isolation \
    --target "$folder/site" -C cmake.define.XGRAPH_WERROR=ON -C install.strip=false "${@:2}" .
  # The safe path keeps the checkout, and any extension in it, from coming first.
  export PYTHONPATH=$folder/site:$root/tests/support:$root/tests/scripts:$root/.ci
  export PYTHONSAFEPATH=1
}
