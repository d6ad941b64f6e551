#!/usr/bin/env bash
# deb.sh PROGRAM FOLDER: writes a Debian package there, for the release that this machine runs.
set -euo pipefail
package=$(realpath "$(dirname "$0")")
folder=$(realpath "$2")
version=$("$1" --version | cut -d ' ' -f 2)
umask 022
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

"$package/install.sh" "$1" /usr "$work/root" >/dev/null
cd "$work"
mkdir root/DEBIAN
# dpkg-shlibdeps insists on this file, and needs nothing from it.
install -D /dev/null debian/control
libraries=$(dpkg-shlibdeps -O --warnings=0 root/usr/bin/pagoda)

if grep -q libcublasLt root/usr/bin/pagoda; then
    devices="It runs on the CPU, and on NVIDIA GPUs with driver 580 or later. One other than
 an H100 or H200 also needs libcublasLt.so.13, from the package
 libcublas-13-0 in NVIDIA's CUDA repository."
else
    devices="It runs on the CPU, and was built without CUDA."
fi
if grep -q libvulkan root/usr/bin/pagoda; then
    devices+=$'\n With libvulkan1 and a driver, it runs on any GPU that has Vulkan 1.3.'
fi

cat >root/DEBIAN/control <<END
Package: pagoda
Version: $version
Architecture: $(dpkg --print-architecture)
Maintainer: ${DEBFULLNAME:-$(id -un)} <${DEBEMAIL:-$(id -un)@localhost}>
Installed-Size: $(du -sk root | cut -f 1)
Depends: ${libraries#shlibs:Depends=}, ca-certificates
Suggests: libcublas-13-0, libvulkan1, mesa-vulkan-drivers
Section: net
Priority: optional
Description: multi-tenant language model server
 Pagoda serves a language model behind OpenAI's API, with keys, fair shares,
 quotas and a usage ledger.
 .
 $devices
END
install "$package"/{postinst,prerm} root/DEBIAN
dpkg-deb --root-owner-group -Zgzip --build root "$folder"
