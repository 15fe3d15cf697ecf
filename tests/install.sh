#!/bin/sh
# install.sh BINARIES DEB
#
# Installs cavvy outside the checkout twice, from the package DEB and with `cargo install` from the
# checkout's last commit, and runs a codex turn with each. BINARIES has cavvy-dev and
# scripted-model. Nothing is installed on the machine: both go into a scratch folder.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
binaries=$(cd "$1" && pwd)
deb=$2
codex=$("$binaries/cavvy-dev" fetch | sed -n 's/^codex: //p')

# A sandbox replaces /tmp.
scratch=$(mktemp -d /var/tmp/cavvy-install.XXXXXX)
model=
stop() {
    [ -z "${home:-}" ] || cavvy shutdown >/dev/null || true
    [ -z "$model" ] || kill "$model"
    rm -rf "$scratch"
}
trap stop EXIT
trap 'exit 1' HUP INT TERM

echo '[{"items": [{"shell": "echo sum-$((2 + 3)) >note"}]}, {"items": [{"text": "Written."}]}]' >"$scratch/script"
mkfifo "$scratch/url"
"$binaries/scripted-model" --repeat "$scratch/script" </dev/null >"$scratch/url" &
model=$!
read -r url <"$scratch/url"

cavvy() {
    env -i -C "$home/project" HOME="$home" PATH="$bin:/usr/bin:/bin" \
        OPENAI_API_KEY=sk-dummy-install OPENAI_BASE_URL="$url" cavvy "$@" </dev/null
}

# run_a_turn NAME BIN: the client has to find its own daemon, and start it.
run_a_turn() {
    home=$scratch/home-$1 bin=$2
    mkdir -p "$home/project" "$home/.config/cavvy"
    printf '[harnesses.codex]\ncommand = "%s"\n' "$codex" >"$home/.config/cavvy/config.toml"
    cavvy run --json --harness codex --model openai/gpt-5.5 'Write a note.' >"$home/events"
    tail -n 1 "$home/events" | grep '"text":"Written."' | grep -q '"path":"note"'
    grep -qx sum-5 "$home/project/note"
    cavvy shutdown >/dev/null
    echo "ok: a codex turn, installed from $1"
}

dpkg-deb -x "$deb" "$scratch/deb"
for file in man/man1/cavvy-run.1.gz man/man1/cavvyd.1.gz; do
    zgrep -q 'socket\|model' "$scratch/deb/usr/share/$file"
done
bash -ec '. "$0"; complete -p cavvy' "$scratch/deb/usr/share/bash-completion/completions/cavvy" >/dev/null
run_a_turn deb "$scratch/deb/usr/bin"

# The target folder has most dependencies built already. A protoc that is asked for fails.
(
    cd "$scratch"
    PROTOC=/bin/false ${CARGO:-cargo} install --quiet --locked --debug --root "$scratch/git" \
        --target-dir "$(dirname "$binaries")" --git "file://$checkout" \
        --rev "$(git -C "$checkout" rev-parse HEAD)" cavvy cavvyd
)
run_a_turn git "$scratch/git/bin"
