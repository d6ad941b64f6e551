#include "kernels/vulkan/runtime/pipelines.h"

#include <fcntl.h>
#include <gnutls/crypto.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/file.h"

enum {
    // A file is a digest and then the driver's data, since a driver may crash on any that is
    // damaged.
    DIGEST_BYTES = 32,
    // Each release's shaders add to the file, so one that has grown past this starts afresh.
    CACHE_LIMIT = 256 << 20,
};

#ifdef PAGODA_VULKAN_COOPERATIVE
#define BUILT_SHADERS(X) PLAIN_SHADERS(X) COOPERATIVE_SHADERS(X)
#else
#define BUILT_SHADERS(X) PLAIN_SHADERS(X)
#endif

// The Makefile names SPIRV_FOLDER.
#define EMBED(name)                                                                                \
    __asm__(".pushsection .rodata\n.balign 4\nspirv_" #name ":\n.incbin \"" SPIRV_FOLDER "/" #name \
            ".spv\"\nspirv_" #name "_end:\n.popsection");                                          \
    extern const char spirv_##name[], spirv_##name##_end[];
BUILT_SHADERS(EMBED)

static const char *const spirv[SHADER_COUNT][2] = {
#define LIST(name) [SHADER_##name] = {spirv_##name, spirv_##name##_end},
    BUILT_SHADERS(LIST)};

// One file for each kind of device. The driver ignores what another version of it wrote.
static char *find_cache(const VkPhysicalDeviceProperties *device) {
    const char *caches = getenv("XDG_CACHE_HOME");
    const char *home = getenv("HOME");
    bool is_named = caches != NULL && caches[0] != '\0';
    if (!is_named && (home == NULL || home[0] == '\0')) {
        return NULL;
    }
    return memory_format("%s%s/pagoda/pipelines/%04x-%04x", is_named ? caches : home,
                         is_named ? "" : "/.cache", device->vendorID, device->deviceID);
}

static void digest(const char *data, size_t bytes, char *result) {
    gnutls_hash_fast(GNUTLS_DIG_SHA256, data, bytes, result);
}

static void create_cache(Pipelines *pipelines) {
    VulkanDriver *driver = pipelines->driver;
    VkPipelineCacheCreateInfo info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO};
    AUTO_FREE Bytes file = {0};
    if (pipelines->cache_path != NULL &&
        file_read_text(pipelines->cache_path, CACHE_LIMIT, &file, &(Error){0}) == STATUS_OK &&
        file.length > DIGEST_BYTES) {
        char found[DIGEST_BYTES];
        digest(file.data + DIGEST_BYTES, file.length - DIGEST_BYTES, found);
        info.pInitialData = file.data + DIGEST_BYTES;
        info.initialDataSize =
            memcmp(found, file.data, DIGEST_BYTES) == 0 ? file.length - DIGEST_BYTES : 0;
    }
    pipelines->saved_bytes = info.initialDataSize;
    driver_check(driver,
                 driver->CreatePipelineCache(driver->device, &info, NULL, &pipelines->cache),
                 "read its pipelines");
}

// Another process may be reading or writing it, so it is moved into place when whole.
static void replace_file(char *path, const char *data, size_t bytes) {
    for (char *slash = path; (slash = strchr(slash + 1, '/')) != NULL;) {
        *slash = '\0';
        mkdir(path, 0777);
        *slash = '/';
    }
    AUTO_FREE char *temporary = memory_format("%s.XXXXXX", path);
    int file = mkostemp(temporary, O_CLOEXEC);
    if (file >= 0) {
        bool is_whole = write(file, data, bytes) == (ssize_t)bytes;
        if (close(file) != 0 || !is_whole || rename(temporary, path) != 0) {
            unlink(temporary);
        }
    }
}

void pipelines_save(Pipelines *pipelines) {
    const VulkanDriver *driver = pipelines->driver;
    if (pipelines->saved_count == pipelines->made.count || pipelines->cache_path == NULL) {
        return;
    }
    pipelines->saved_count = pipelines->made.count;
    size_t bytes = 0;
    driver->GetPipelineCacheData(driver->device, pipelines->cache, &bytes, NULL);
    if (bytes == pipelines->saved_bytes) {
        return;
    }
    pipelines->saved_bytes = bytes;
    AUTO_FREE char *file = memory_allocate(DIGEST_BYTES + bytes, 1);
    if (driver->GetPipelineCacheData(driver->device, pipelines->cache, &bytes,
                                     file + DIGEST_BYTES) == VK_SUCCESS) {
        digest(file + DIGEST_BYTES, bytes, file);
        replace_file(pipelines->cache_path, file, DIGEST_BYTES + bytes);
    }
}

void pipelines_open(Pipelines *pipelines, VulkanDriver *driver) {
    *pipelines = (Pipelines){driver, .cache_path = find_cache(&driver->properties)};
    VkPushConstantRange arguments = {VK_SHADER_STAGE_COMPUTE_BIT, 0, VULKAN_ARGUMENT_BYTES};
    VkPipelineLayoutCreateInfo info = {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                       .pushConstantRangeCount = 1,
                                       .pPushConstantRanges = &arguments};
    driver_check(driver,
                 driver->CreatePipelineLayout(driver->device, &info, NULL, &pipelines->layout),
                 "start");
    create_cache(pipelines);
}

void pipelines_close(Pipelines *pipelines) {
    const VulkanDriver *driver = pipelines->driver;
    for (size_t i = 0; i < pipelines->made.count; i++) {
        driver->DestroyPipeline(driver->device, pipelines->made.items[i].pipeline, NULL);
    }
    for (int i = 0; i < SHADER_COUNT; i++) {
        driver->DestroyShaderModule(driver->device, pipelines->modules[i], NULL);
    }
    driver->DestroyPipelineCache(driver->device, pipelines->cache, NULL);
    driver->DestroyPipelineLayout(driver->device, pipelines->layout, NULL);
    free(pipelines->made.items);
    free(pipelines->cache_path);
}

static VkShaderModule module_of(Pipelines *pipelines, Shader shader) {
    VulkanDriver *driver = pipelines->driver;
    VkShaderModule *module = &pipelines->modules[shader];
    VkShaderModuleCreateInfo info = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                     .codeSize = spirv[shader][1] - spirv[shader][0],
                                     .pCode = (const uint32_t *)spirv[shader][0]};
    if (*module == VK_NULL_HANDLE) {
        driver_check(driver, driver->CreateShaderModule(driver->device, &info, NULL, module),
                     "read a shader");
    }
    return *module;
}

static VkPipeline compile(Pipelines *pipelines, const Kernel *kernel) {
    static const VkSpecializationMapEntry entries[] = {
#define LOCATE(id, field, name) {id, offsetof(Kernel, field), sizeof(int32_t)},
        SPECIALISATIONS(LOCATE)};
    VulkanDriver *driver = pipelines->driver;
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroup = {
        VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
        .requiredSubgroupSize = kernel->subgroup_size};
    VkComputePipelineCreateInfo info = {
        VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                  driver->sets_subgroup_size ? &subgroup : NULL,
                  VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
                  VK_SHADER_STAGE_COMPUTE_BIT, module_of(pipelines, kernel->shader), "main",
                  &(VkSpecializationInfo){COUNT_OF(entries), entries, sizeof *kernel, kernel}},
        .layout = pipelines->layout};
    VkPipeline pipeline = VK_NULL_HANDLE;
    if (driver->status == STATUS_OK) {
        driver_check(driver,
                     driver->CreateComputePipelines(driver->device, pipelines->cache, 1, &info,
                                                    NULL, &pipeline),
                     "compile a shader");
    }
    return pipeline;
}

VkPipeline pipelines_get(Pipelines *pipelines, const Kernel *kernel) {
    for (size_t i = 0; i < pipelines->made.count; i++) {
        if (memcmp(&pipelines->made.items[i].kernel, kernel, sizeof *kernel) == 0) {
            return pipelines->made.items[i].pipeline;
        }
    }
    VkPipeline pipeline = compile(pipelines, kernel);
    ARRAY_APPEND(&pipelines->made, (Pipeline){*kernel, pipeline});
    return pipeline;
}
