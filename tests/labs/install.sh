#!/usr/bin/env bash
# Installs the servers that the tests start: Debian's packages, and into .labs/ Kubernetes and
# llama.cpp from conda-forge, and a newer Slurm from Debian 13. It starts no service, and repeats no
# step.
set -euo pipefail
cd "$(dirname "$0")/../.."

packages=(
  slurm-wlm slurmdbd munge mariadb-server prometheus victoria-metrics postgresql
  chromium fonts-dejavu-core slapd ldap-utils prometheus-alertmanager
  iproute2 jq openssl util-linux gcc libc6-dev time systemd patchelf
  gawk python3-requests python3-blessed # For the original pestat and jobstats.
)

lacking() {
  echo "tests/labs/install.sh: $1" >&2
  [[ -z ${CI:-} ]] || exit 1
}

# from_conda_forge PROGRAM FOLDER PACKAGE...
from_conda_forge() {
  if [[ -x $1 ]]; then
    return
  elif command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$PWD/.labs/$2" --channel conda-forge "${@:3}"
  else
    lacking "$3 is installed with micromamba, which is not on PATH; its tests will be skipped"
  fi
}

{ # One after the other, since they share micromamba's cache.
  from_conda_forge "${KUBE_LAB_BIN:-.labs/kube/bin}/helm" kube \
    kubernetes-server kubernetes-client kubernetes-helm etcd
  from_conda_forge .labs/llama/bin/llama-server llama 'llama.cpp=9222=cpu*'
} &
conda=$!

can_install() { ((EUID == 0)) && command -v apt-get >/dev/null; }

missing=()
for package in "${packages[@]}"; do
  dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
done
if can_install && [[ ${missing[*]} || ! -d .labs/slurm-24.11 ]]; then
  apt-get update -qq
fi

if [[ ! -d .labs/slurm-24.11 ]]; then
  if can_install; then
    bash tests/labs/trixie-root .labs/slurm-24.11 &
    slurm=$!
  else
    lacking "unpacking Slurm 24.11 takes root on Debian; its tests will be skipped"
  fi
fi

if ((${#missing[@]})); then
  if can_install; then
    if [[ ! -e /usr/sbin/policy-rc.d ]]; then # Debian would start each server as it installs it.
      printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
      chmod +x /usr/sbin/policy-rc.d
      trap 'rm /usr/sbin/policy-rc.d' EXIT
    fi
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
  else
    lacking "installing ${missing[*]} takes root on Debian; tests that need them will be skipped"
  fi
fi

wait "$conda"
[[ -z ${slurm:-} ]] || wait "$slurm" || lacking "Slurm 24.11 could not be unpacked"
