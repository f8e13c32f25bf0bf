# Sourced by setup.sh and test.sh. `environment NAME` makes $ENVS/NAME if it is missing or out of date,
# and installs this checkout into it.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
ENVS=${DGPRECOMPILE_ENVS:-${XDG_CACHE_HOME:-$HOME/.cache}/dgprecompile/envs}
PYTHON=${PYTHON:-python3}
export DGPRECOMPILE_ENVS=$ENVS

system_packages() {
    local missing=()
    [[ $1 == quick ]] || command -v g++ >/dev/null || missing+=(g++)
    "$PYTHON" -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
    if ((${#missing[@]})); then
        if ((EUID == 0)) && command -v apt-get >/dev/null; then
            apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}"
        else
            echo "Install these system packages, then run this again: ${missing[*]}" >&2
            exit 3
        fi
    fi
    if ! "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
        echo "Found $("$PYTHON" -V); expected 3.10 or later. Name another with PYTHON=python3.12." >&2
        exit 3
    fi
}

has_nvcc() {
    command -v nvcc >/dev/null || [[ -x ${CUDA_HOME:-${CUDA_PATH:-/usr/local/cuda}}/bin/nvcc ]]
}

site_packages() { "$ENVS/$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

install_stack() {
    local extras=$2
    [[ $1 == quick ]] || has_nvcc || extras+=,nvcc
    "$PYTHON" -m venv "$ENVS/$1"
    "$ENVS/$1/bin/python" -m pip install -q -e "${ROOT}[$extras]"
}

# An engine borrows its stack's torch through links, rather than taking 5 GB more.
# vLLM's must not see sgl-deep-gemm, which would replace its own copy.
install_engine() {
    local folder=$ENVS/$1 stack=default package
    [[ $1 != *-older ]] || stack=older
    "$PYTHON" -m venv --without-pip "$folder"
    rm -rf "$folder/shared" && mkdir "$folder/shared"
    for package in "$(site_packages $stack)"/*; do
        case $1/${package##*/} in
            vllm*/*deep_gemm* | */*dgprecompile* | */__pycache__ | *.pth) ;;
            *) ln -s "$package" "$folder/shared/" ;;
        esac
    done
    # The second line counts dgprecompile's own commands and rehearsals in the coverage. A server would only be slowed.
    printf '%s\n' "$folder/shared" \
        'import sys; "".join(sys.orig_argv[1:3]).startswith("-mdgprecompile") and __import__("coverage").process_startup()' \
        >"$(site_packages "$1")/shared.pth"
    "$folder/bin/python" -m pip install -q --no-deps -r "$ROOT/tests/requirements/$1.txt"
    "$folder/bin/python" -m pip install -q --no-deps -e "$ROOT"
}

environment() {
    local stamp=$ENVS/$1/stamp pins=$ROOT/tests/requirements/$1.txt wanted
    wanted=$({ echo "$ROOT"; has_nvcc || echo nvcc; cat "$ROOT/setup.cfg"; [[ ! -f $pins ]] || cat "$pins"; } | sha256sum)
    if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
        echo "Setting up $ENVS/$1" >&2
        system_packages "$1"
        case $1 in
            quick) install_stack quick dev ;;
            default | older) install_stack "$1" "$1,dev" ;;
            *) install_engine "$1" ;;
        esac
        echo "$wanted" >"$stamp"
    fi
    # The tests spend half of their time on imports, and a fifth of that goes on collections that free nothing.
    echo 'import gc, os; "PYTEST_VERSION" in os.environ and gc.set_threshold(100_000)' >"$(site_packages "$1")/tests.pth"
}

# The tests of the store use its S3 server, and are skipped without it.
seaweedfs() {
    if [[ ! -x $ENVS/seaweedfs/bin/weed ]] && command -v micromamba >/dev/null; then
        micromamba create -q -y -p "$ENVS/seaweedfs" -c conda-forge seaweedfs || echo "SeaweedFS was not installed." >&2
    fi
}
