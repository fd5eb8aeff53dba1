#!/usr/bin/env bash
# Installs the last commit as users do, from a wheel and from a git URL, under each Python that is named, and runs it as
# a user who cannot write to the install. Then each Python trains on the shards of the others. Run it as root,
# with Pythons that any user may run:
#
#     tests/installs.sh python3.11 python3.13
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
chmod 755 "$scratch"
cd "$scratch"

git clone --quiet "$repository" source
"$1" -m venv tools
tools/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
install -d -o nobody data runs
if [ -d "${BRONX_DATA:-}/cora" ]; then cp -rL "$BRONX_DATA/cora" data; fi

as_nobody() {
    setpriv --reuid nobody --regid nogroup --clear-groups \
        env -i -C runs PATH=/usr/bin:/bin HOME=/nonexistent BRONX_DATA="$scratch/data" \
        PYTHONPYCACHEPREFIX="$scratch/runs/bytecode" "$@"
}

for python in "$@"; do
    for origin in wheel git; do
        name=$(basename "$python")-$origin
        echo "== $name"
        "$python" -m venv "$name"
        package=$(echo dist/*.whl)
        if [ $origin = git ]; then
            package=git+file://$scratch/source
            # The dependencies, gigabytes of them, are linked from the environment before.
            cp -aln "${name%git}wheel"/lib/. "$name/lib"
            rm -r "$name"/lib/*/site-packages/bronx_gnn*
        fi
        "$name/bin/pip" install --quiet --no-compile "$package"
        as_nobody "$scratch/$name/bin/bronx" run
        as_nobody "$scratch/$name/bin/bronx" run cora --parts 4 --workers 2 --out "$name"
        grep '"method"' "runs/$name/shards/manifest.json"
    done
done

for python in "$@"; do
    for other in "$@"; do
        if [ "$python" != "$other" ]; then
            echo "== $python on the shards of $other"
            as_nobody "$scratch/$(basename "$python")-wheel/bin/bronx" \
                train "$(basename "$other")-wheel/shards" --out "$(basename "$python")-on-$(basename "$other")" --no-tracking
        fi
    done
done
echo "== a logged model, served from an environment that has only its own requirements"
(
    cd runs
    # A model's requirements are pinned for the Python that logged it.
    version=$("$1" -c 'import platform; print(platform.python_version())')
    model=$(dirname "$(grep -rlx --include MLmodel " *python_version: $version" mlruns | sed -n 1p)")
    "$1" -m venv ../served
    (cd "$model" && "$scratch/served/bin/pip" install --quiet --no-compile --requirement requirements.txt)
    port=$("$1" -c 'import socket; s = socket.create_server(("127.0.0.1", 0)); print(s.getsockname()[1])')
    PATH=$scratch/served/bin:$PATH MLFLOW_DISABLE_TELEMETRY=true \
        setsid mlflow models serve --model-uri "$model" --env-manager local --host 127.0.0.1 --port "$port" &
    trap "kill -- -$!" EXIT
    curl --silent --fail --retry 120 --retry-delay 1 --retry-connrefused --header 'Content-Type: application/json' \
        --data "@$model/serving_input_example.json" "http://127.0.0.1:$port/invocations" | grep probabilities
)
echo "== the lowest releases of pydantic and MLflow that pyproject.toml allows"
name=$(basename "$1")-wheel
floors=$(grep -oE '"(pydantic|mlflow)>=[0-9.]+' source/pyproject.toml | tr -d '"' | sed 's/>=/==/')
"$name/bin/pip" install --quiet --no-compile $floors dist/*.whl
as_nobody MLFLOW_TRACKING_URI=sqlite:///floors.db "$scratch/$name/bin/bronx" run --out floors
as_nobody MLFLOW_TRACKING_URI=sqlite:///floors.db "$scratch/$name/bin/bronx" sync floors
echo "Every install works."
