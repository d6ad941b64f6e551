#!/usr/bin/env bash
# install.sh PROGRAM PREFIX [DESTDIR]
set -euo pipefail
program=$(realpath "$1")
prefix=$(realpath -ms "${2:-/}")
root=$(realpath -m "${3-}$prefix")
cd "$(dirname "$0")"
umask 022

# put PATH: installs the standard input.
put() {
    install -D -m 644 /dev/stdin "$root/$1"
}

install -D --strip "$program" "$root/bin/pagoda"
./manual.sh "$program" | gzip -9n | put share/man/man1/pagoda.1.gz
put share/bash-completion/completions/pagoda <completion.bash
put share/pagoda/pagoda.json <pagoda.json
put lib/sysusers.d/pagoda.conf <sysusers.conf
unit=$(<pagoda.service) files=$(<tmpfiles.conf)
put lib/systemd/system/pagoda.service <<<"${unit//@PREFIX@/"$prefix"}"
put lib/tmpfiles.d/pagoda.conf <<<"${files//@PREFIX@/"$prefix"}"
{
    cat ../../LICENSE
    echo $'\nThe program holds copies of marked (MIT licence) and DOMPurify (Apache 2.0 or MPL 2.0).'
    echo "It serves them with their notices, as /page/marked.js and /page/purify.js."
} | put share/doc/pagoda/copyright
for page in ../../docs/*/*; do
    put "share/doc/pagoda/${page#../../docs/}" <"$page"
done
echo "  installed $root/bin/pagoda"
