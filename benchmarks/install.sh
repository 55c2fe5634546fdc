#!/usr/bin/env bash
# Install this checkout's last commit into new environments, and use it from another directory.
#   install.sh [OUT]    needs uv on the PATH; OUT receives the environments and the images
# With OCC4D_SAMPLE_DATA, each install also forecasts and draws a window of a real drive.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
sample_root=${OCC4D_SAMPLE_DATA:+$(realpath "$OCC4D_SAMPLE_DATA/occ3d")}
if [[ ${1:-} ]]; then
    mkdir "$1" && cd "$1"
else
    cd "$(mktemp -d)" && trap "rm -rf ${PWD@Q}" EXIT
fi
documented_command=$(sed -n '/^python -c/,/^```/p' "$checkout/docs/how-to/install.md" | sed '$d')

git clone --quiet "$checkout" source
uv build --quiet --wheel source --out-dir .
wheel=$(realpath occ4d-*.whl)

# check_install NAME SOURCE COMMAND
check_install() (
    mkdir "$1" && cd "$1"
    uv venv --quiet --seed --python "$(cat "$checkout/.python-version")"
    source .venv/bin/activate
    SECONDS=0
    SOURCE=$2 bash -c "$3" > install.log 2>&1 || { cat install.log; exit 1; }
    echo "$1: installed in $SECONDS s"

    # An empty libGL simulates a missing one. Only OpenCV's desktop build loads it.
    mkdir libraries && touch libraries/libGL.so.1
    export LD_LIBRARY_PATH=$PWD/libraries
    if [[ $1 == pip ]] && ! python -c 'import occ4d.plugin' 2> error.txt; then
        eval "$(grep --only-matching 'pip install .*' error.txt)"
    fi

    occ4d doctor
    occ4d demo --cfg-options demo.world.{train_scenes=1,val_scenes=1,frames=10} \
        demo.scene=demo-val-0000 demo.frame=3 train_cfg.max_iters=2
    echo '_base_ = [__import__("occ4d").config_path("gast-tiny")]' > custom.py
    occ4d train custom.py --data-root work_dirs/demo/world \
        --cfg-options train_cfg.max_iters=2 train_dataloader.num_workers=1 > train.log
    test -f work_dirs/custom/iter_2.pth
    [[ -z $sample_root ]] || occ4d forecast rigid-warp --data-root "$sample_root" \
        --scene scene-0268 --frame 10 --out forecast
)

check_install wheel "$wheel" "$documented_command"
check_install git "git+file://$checkout" "$documented_command"
check_install pip "$wheel" 'pip install "$SOURCE"'
echo "Installed from a wheel, from git and with pip, and ran without libGL."
