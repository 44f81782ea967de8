# shellcheck shell=bash
# Shared by the scripts beside it, which run from the top of the checkout.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
build=${BUILD_DIR:-build}
# The CUDA Toolkit is optional, and is not installed here.
PATH=$PATH:/usr/local/cuda/bin
source scripts/report.sh

# Installs those of the Debian or Ubuntu packages that are missing.
install_missing() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu. The build needs the like of: $*"
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "Installing: ${missing[*]}"
  ((EUID == 0)) || as_root=(sudo)
  if ! { "${as_root[@]}" apt-get update -qq &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null; }; then
    echo "That failed. As root, run: apt-get install ${missing[*]}" >&2
    exit 1
  fi
}

install_build_tools() {
  local packages=(pkg-config libfmt-dev libhwloc-dev libssl-dev libpmix-dev libucx-dev libcli11-dev nlohmann-json3-dev openmpi-bin libopenmpi-dev)
  command -v cmake >/dev/null || packages+=(cmake)
  command -v c++ >/dev/null || packages+=(g++)
  command -v make >/dev/null || packages+=(make)
  install_missing "${packages[@]}" "$@"
}

has_gpu() { nvidia-smi -L >/dev/null 2>&1; }

# Builds kernels for one GPU generation: this machine's, or else Hopper.
configure() {
  local architecture=90-real
  # CMake has `native` only from 3.24 on.
  has_gpu && architecture=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader |
    sort -u | sed 's/\.//; s/$/-real/' | paste -sd';')
  cmake -S . -B "$build" --log-level=WARNING -DCMAKE_CUDA_ARCHITECTURES="${CUDAARCHS:-$architecture}" "$@" >/dev/null
}

# The host side alone, with Clang. The fuzzers share the first build.
configure_sanitized() {
  install_build_tools libgtest-dev iproute2 clang-14 libclang-rt-14-dev
  local sanitizers=$1
  [[ $1 == address ]] && sanitizers=address,undefined
  build=${BUILD_DIR:-build}/$1
  CC=clang-14 CXX=clang++-14 cmake -S . -B "$build" --log-level=WARNING -DTUTTI_CUDA=OFF -DTUTTI_PROGRAMS=OFF \
    -DTUTTI_SANITIZE="$sanitizers" -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O1 -g1" \
    -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 >/dev/null
}

compile() {
  echo "Building in $build"
  cmake --build "$build" --parallel "$(nproc)" "$@"
}
