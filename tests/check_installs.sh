#!/usr/bin/env bash
# Installs a wheel and a git URL as a user would, with no constraints, and runs a short demo outside the checkout.
# Usage: check_installs.sh UV PYTHON...
set -euo pipefail
uv=$(realpath "$1")
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export NO_GCE_CHECK=true TPU_SKIP_MDS_QUERY=1 HF_HUB_OFFLINE=1 XDG_CACHE_HOME="$scratch/cache" UV_CACHE_DIR=$("$uv" cache dir)

"$uv" build --quiet --python "$1" --out-dir "$scratch/dist" "$(dirname "$0")/.."
cd "$scratch"
# From the source archive, so that the repository holds the working tree and not its last commit.
mkdir repository
tar -xzf dist/*.tar.gz --strip-components 1 -C repository
git -C repository init --quiet
git -C repository add --all
git -C repository -c user.name=test -c user.email=test@localhost commit --quiet --message source

# Every install line in the docs resolves. Those with libtpu are left out, as it is from CI.
wheel=$(echo dist/*.whl)
grep -ohE "pip install [^\`|#]*" repository/README.md repository/docs/*.md repository/examples/*.ipynb |
    sed -E 's/ *(&&.*)?$//; s/\$\(find [^)]*\)|[^ ]*mesh_dalle-[^ ]*/./' | grep -vE -e '--|-r |jax\[tpu\]' | sort -u |
    while read -r line; do
        xargs -n1 <<<"${line#pip install}" | sed -E "s|^\.|$wheel|" | "$uv" pip compile --quiet --python "${@: -1}" - >/dev/null
        echo "It resolves: $line"
    done

check_portable() {
    local flags=(--prompt "red apple" --seed 5 --guidance 3)
    venv/bin/mesh-dalle export demo/dalle --portable --out portable
    venv/bin/mesh-dalle sample demo/dalle "${flags[@]}" --engine xla --out ours
    "$uv" venv --quiet --python "$1" alone
    "$uv" pip install --quiet --python alone --requirement portable/requirements.txt
    alone/bin/python portable/sample.py "${flags[@]}" --out theirs.png
    cmp theirs.png ours/0*.png
    echo "A portable export drew the same picture, in an environment made from its requirements.txt"
}

for python in "$@"; do
    for source in dist/*.whl "git+file://$scratch/repository"; do
        rm -rf venv demo
        "$uv" venv --quiet --python "$python" venv
        "$uv" pip install --quiet --python venv "$source"
        # Where there are two engines, each source tries one.
        engine=estimator
        if [[ $source == git* ]] && venv/bin/python -c 'import sys; sys.exit(sys.version_info < (3, 12))'; then engine=xla; fi
        venv/bin/mesh-dalle demo --engine $engine --set train_steps=4 --set eval_steps=1 2>log || { cat log; exit 1; }
        test -s demo/samples.png
        echo "$(venv/bin/mesh-dalle --version | tail -1): the demo ran on $engine, from ${source%%:*}"
        if [[ $engine == xla ]]; then check_portable "$python"; fi
    done
done
