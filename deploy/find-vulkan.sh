#!/usr/bin/env bash
# Prints the folder whose bin/glslc and Vulkan 1.3 headers to build with, or nothing if there is none.
# The word "cooperative" follows if they have cooperative matrices and bfloat16, and one that has
# those comes first. It looks at the compiler on PATH, and then at the one that set-up installs.
set -euo pipefail

# compiles FOLDER EXTENSION...
compiles() {
    { echo '#version 460' && printf '#extension %s : require\n' "${@:2}" && echo 'void main() {}'; } |
        "$1/bin/glslc" --target-env=vulkan1.3 -fshader-stage=compute - -o /dev/null 2>/dev/null
}

declares() {
    grep -qs "define $2 " "$1/include/vulkan/vulkan_core.h"
}

on_path=$(command -v glslc || echo /usr/bin/glslc)
plain=
for folder in "${on_path%/bin/glslc}" "${XDG_CACHE_HOME:-$HOME/.cache}/pagoda/vulkan"; do
    if declares "$folder" VK_KHR_shader_bfloat16 &&
        compiles "$folder" GL_KHR_cooperative_matrix GL_EXT_bfloat16; then
        echo "$folder cooperative"
        exit
    elif [[ -z $plain ]] && declares "$folder" VK_VERSION_1_3 &&
        compiles "$folder" GL_EXT_buffer_reference; then
        plain=$folder
    fi
done
echo "$plain"
