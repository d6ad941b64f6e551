#include "kernels/vulkan/runtime/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

enum {
    MOST_DEVICES = 64,
    MOST_FAMILIES = 16,
    LEAST_THREADS = 256,
    LEAST_SHARED_BYTES = 32 << 10,
    USUAL_SUBGROUP = 32,
};

// Headers and compilers older than an extension leave it out of the build.
#ifdef PAGODA_VULKAN_COOPERATIVE
typedef struct {
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices;
    VkPhysicalDeviceShaderBfloat16FeaturesKHR bfloat16;
} OptionalFeatures;
#else
typedef char OptionalFeatures;
#endif

// What the device is created with.
typedef struct {
    VkPhysicalDeviceFeatures2 v10;
    VkPhysicalDeviceVulkan11Features v11;
    VkPhysicalDeviceVulkan12Features v12;
    VkPhysicalDeviceVulkan13Features v13;
    OptionalFeatures optional;
    const char *extensions[3];
    uint32_t extension_count;
} Features;

static const char *describe_result(VkResult result) {
    switch (result) {
    case VK_ERROR_DEVICE_LOST:
        return "the device was lost";
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
        return "the device is out of memory";
    case VK_ERROR_OUT_OF_HOST_MEMORY:
        return "the host is out of memory";
    default:
        return "the driver refused";
    }
}

bool driver_check(VulkanDriver *driver, VkResult result, const char *action) {
    if (result < 0 && driver->status == STATUS_OK) {
        driver->status =
            error_set(&driver->error, STATUS_SYSTEM, "the GPU failed to %s: %s (Vulkan's error %d)",
                      action, describe_result(result), result);
    }
    return driver->status == STATUS_OK;
}

Status driver_status(const VulkanDriver *driver, Error *error) {
    if (driver->status != STATUS_OK) {
        *error = driver->error;
    }
    return driver->status;
}

// State of the process, as the loader's own is. Destroying the last instance would unload the
// drivers, which leave handlers behind that run as a thread or the process ends.
static PFN_vkGetInstanceProcAddr find_function;
static VkInstance process_instance;

static void open_loader(void) {
    void *loader = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
    if (loader == NULL) {
        return;
    }
    find_function = (PFN_vkGetInstanceProcAddr)dlsym(loader, "vkGetInstanceProcAddr");
    PFN_vkCreateInstance create = (PFN_vkCreateInstance)find_function(NULL, "vkCreateInstance");
    VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                     .pApplicationName = "pagoda",
                                     .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo info = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                 .pApplicationInfo = &application};
    VkInstance instance = NULL;
    process_instance = create(&info, NULL, &instance) == VK_SUCCESS ? instance : NULL;
}

static Status find_instance(VulkanDriver *driver, Error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_loader);
    if (process_instance == NULL) {
        return error_set(error, STATUS_NOT_FOUND, "no Vulkan %s is installed",
                         find_function == NULL ? "loader" : "driver");
    }
    driver->instance = process_instance;
#define LOAD(name) driver->name = (PFN_vk##name)find_function(driver->instance, "vk" #name);
    VULKAN_INSTANCE_FUNCTIONS(LOAD)
#undef LOAD
    return STATUS_OK;
}

static Status choose_device(VulkanDriver *driver, int32_t index, Error *error) {
    static const VkPhysicalDeviceType order[] = {
        VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
        VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU, VK_PHYSICAL_DEVICE_TYPE_OTHER,
        VK_PHYSICAL_DEVICE_TYPE_CPU};
    VkPhysicalDevice devices[MOST_DEVICES];
    uint32_t count = COUNT_OF(devices);
    if (driver->EnumeratePhysicalDevices(driver->instance, &count, devices) < 0 || count == 0) {
        return error_set(error, STATUS_NOT_FOUND, "Vulkan's drivers find no device");
    }
    for (size_t i = 0; i < COUNT_OF(order) * count; i++) {
        driver->physical = devices[i % count];
        driver->GetPhysicalDeviceProperties(driver->physical, &driver->properties);
        if (driver->properties.deviceType == order[i / count] && index-- == 0) {
            return STATUS_OK;
        }
    }
    return error_set(error, STATUS_INVALID, "the last device is vulkan:%u", count - 1);
}

static Status require(const VulkanDriver *driver, bool has, const char *what, Error *error) {
    return has ? STATUS_OK
               : error_set(error, STATUS_UNSUPPORTED, "%s lacks %s", driver->properties.deviceName,
                           what);
}

static Status read_limits(VulkanDriver *driver, Error *error) {
    const VkSubgroupFeatureFlags operations =
        VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    const VkPhysicalDeviceLimits *limits = &driver->properties.limits;
    TRY(require(driver, driver->properties.apiVersion >= VK_API_VERSION_1_3, "Vulkan 1.3", error));
    VkPhysicalDeviceVulkan13Properties v13 = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
    VkPhysicalDeviceVulkan11Properties v11 = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES, .pNext = &v13};
    driver->GetPhysicalDeviceProperties2(
        driver->physical, &(VkPhysicalDeviceProperties2){
                              VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &v11});
    driver->buffer_limit = MIN(v11.maxMemoryAllocationSize, v13.maxBufferSize);
    driver->sets_subgroup_size = v13.minSubgroupSize < v13.maxSubgroupSize;
    driver->subgroup_size =
        (int32_t)MIN(MAX(USUAL_SUBGROUP, v13.minSubgroupSize), v13.maxSubgroupSize);
    TRY(require(driver,
                !driver->sets_subgroup_size ||
                    (v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0,
                "a fixed size of subgroups", error));
    TRY(require(driver, driver->subgroup_size >= 4 && driver->subgroup_size <= 64,
                "subgroups of 4 to 64 threads", error));
    TRY(require(driver, (v11.subgroupSupportedOperations & operations) == operations,
                "subgroup arithmetic and shuffles", error));
    TRY(require(driver, limits->maxPushConstantsSize >= VULKAN_ARGUMENT_BYTES,
                "256 bytes of push constants", error));
    TRY(require(driver, limits->maxComputeSharedMemorySize >= LEAST_SHARED_BYTES,
                "32 KiB of shared memory", error));
    return require(driver,
                   MIN(limits->maxComputeWorkGroupInvocations,
                       limits->maxComputeWorkGroupSize[0]) >= LEAST_THREADS,
                   "workgroups of 256 threads", error);
}

// A queue for compute alone, where there is one, does not hold the desktop's drawing up.
static Status choose_queue(VulkanDriver *driver, Error *error) {
    VkQueueFamilyProperties families[MOST_FAMILIES];
    uint32_t count = COUNT_OF(families);
    driver->GetPhysicalDeviceQueueFamilyProperties(driver->physical, &count, families);
    bool has_one = false;
    for (uint32_t i = 0; i < count; i++) {
        VkQueueFlags flags = families[i].queueFlags;
        if ((flags & VK_QUEUE_COMPUTE_BIT) && (!has_one || !(flags & VK_QUEUE_GRAPHICS_BIT))) {
            has_one = true;
            driver->queue_family = i;
            driver->timestamp_bits = families[i].timestampValidBits;
        }
    }
    return require(driver, has_one, "a queue for compute", error);
}

static void link_features(Features *features) {
    *features = (Features){
        .v10 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = &features->v11},
        .v11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, .pNext = &features->v12},
        .v12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, .pNext = &features->v13},
        .v13 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES},
    };
}

static bool take_extension(const VulkanDriver *driver, const char *name, Features *taken) {
    uint32_t count = 0;
    driver->EnumerateDeviceExtensionProperties(driver->physical, NULL, &count, NULL);
    AUTO_FREE VkExtensionProperties *extensions = memory_allocate(count, sizeof *extensions);
    driver->EnumerateDeviceExtensionProperties(driver->physical, NULL, &count, extensions);
    for (uint32_t i = 0; i < count; i++) {
        if (strcmp(extensions[i].extensionName, name) == 0) {
            taken->extensions[taken->extension_count++] = name;
            return true;
        }
    }
    return false;
}

static Status take_required(const VulkanDriver *driver, Features *taken, Error *error) {
    Features offered;
    link_features(&offered);
    driver->GetPhysicalDeviceFeatures2(driver->physical, &offered.v10);
#define TAKE(version, name)                                                                        \
    taken->version.name = VK_TRUE;                                                                 \
    TRY(require(driver, offered.version.name, "the feature " #name, error))
    TAKE(v10.features, shaderInt64);
    TAKE(v11, storageBuffer16BitAccess);
    TAKE(v12, bufferDeviceAddress);
    TAKE(v12, scalarBlockLayout);
#undef TAKE
    // Vulkan 1.3 promises these.
    taken->v12.timelineSemaphore = taken->v12.shaderSubgroupExtendedTypes = VK_TRUE;
    taken->v13.subgroupSizeControl = taken->v13.computeFullSubgroups = VK_TRUE;
    taken->v13.maintenance4 = VK_TRUE;
    return STATUS_OK;
}

#ifdef PAGODA_VULKAN_COOPERATIVE
// The largest whose sides are 8 or 16, as the shaders' tiles need.
static MmaShape choose_mma(const VulkanDriver *driver, VkComponentTypeKHR type) {
    PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR list =
        (PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)find_function(
            driver->instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    uint32_t count = 0;
    list(driver->physical, &count, NULL);
    AUTO_FREE VkCooperativeMatrixPropertiesKHR *all = memory_allocate(count, sizeof *all);
    for (uint32_t i = 0; i < count; i++) {
        all[i].sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR;
    }
    list(driver->physical, &count, all);
    MmaShape best = {0};
    for (const VkCooperativeMatrixPropertiesKHR *one = all; one < all + count; one++) {
        MmaShape shape = {(int32_t)one->MSize, (int32_t)one->NSize, (int32_t)one->KSize};
        bool suits = one->scope == VK_SCOPE_SUBGROUP_KHR && one->AType == type &&
                     one->BType == type && one->CType == VK_COMPONENT_TYPE_FLOAT32_KHR &&
                     one->ResultType == one->CType && (shape.m == 8 || shape.m == 16) &&
                     (shape.n == 8 || shape.n == 16) && (shape.k == 8 || shape.k == 16);
        // lavapipe lists its shapes at any size of subgroup, and crashes unless that is their side.
        suits &= driver->properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU ||
                 driver->subgroup_size == shape.m;
        best = suits && shape.m * shape.n * shape.k > best.m * best.n * best.k ? shape : best;
    }
    return best;
}

static void take_cooperative(VulkanDriver *driver, Features *taken) {
    OptionalFeatures *optional = &taken->optional;
    if (!take_extension(driver, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME, taken)) {
        return;
    }
    optional->matrices.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR;
    optional->bfloat16.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_BFLOAT16_FEATURES_KHR;
    if (take_extension(driver, VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME, taken)) {
        optional->matrices.pNext = &optional->bfloat16;
    }
    Features offered;
    link_features(&offered);
    taken->v13.pNext = offered.v13.pNext = &optional->matrices;
    driver->GetPhysicalDeviceFeatures2(driver->physical, &offered.v10);
    optional->matrices.cooperativeMatrixRobustBufferAccess = VK_FALSE;
    taken->v10.features.shaderInt16 = offered.v10.features.shaderInt16;
    taken->v12.shaderFloat16 = offered.v12.shaderFloat16;
    taken->v12.vulkanMemoryModel = taken->v12.vulkanMemoryModelDeviceScope = VK_TRUE;
    if (optional->matrices.cooperativeMatrix && offered.v12.shaderFloat16) {
        driver->mma[FORMAT_F16] = choose_mma(driver, VK_COMPONENT_TYPE_FLOAT16_KHR);
    }
    if (optional->bfloat16.shaderBFloat16CooperativeMatrix && offered.v10.features.shaderInt16) {
        driver->mma[FORMAT_BF16] = choose_mma(driver, VK_COMPONENT_TYPE_BFLOAT16_KHR);
    }
}
#else
#define take_cooperative(driver, taken) (void)0
#endif

static Status create_device(VulkanDriver *driver, const DeviceOptions *options, Error *error) {
    Features taken;
    link_features(&taken);
    TRY(take_required(driver, &taken, error));
    driver->has_budget = take_extension(driver, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME, &taken);
    if (options->kernel_set != KERNEL_SET_PLAIN) {
        take_cooperative(driver, &taken);
    }
    VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                     .queueFamilyIndex = driver->queue_family, .queueCount = 1,
                                     .pQueuePriorities = &(float){1}};
    VkDeviceCreateInfo info = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                               &taken.v10,
                               .queueCreateInfoCount = 1,
                               .pQueueCreateInfos = &queue,
                               .enabledExtensionCount = taken.extension_count,
                               .ppEnabledExtensionNames = taken.extensions};
    VkDevice device = NULL;
    driver_check(driver, driver->CreateDevice(driver->physical, &info, NULL, &device), "start");
    TRY(driver_status(driver, error));
    driver->device = device;
#define LOAD(name) driver->name = (PFN_vk##name)driver->GetDeviceProcAddr(device, "vk" #name);
    VULKAN_DEVICE_FUNCTIONS(LOAD)
#undef LOAD
    driver->GetDeviceQueue(device, driver->queue_family, 0, &driver->queue);
    return STATUS_OK;
}

Status driver_open(VulkanDriver *driver, const DeviceOptions *options, Error *error) {
    TRY(find_instance(driver, error));
    TRY(choose_device(driver, options->index, error));
    if (options->needs_hardware && driver->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU) {
        return error_set(error, STATUS_NOT_FOUND, "Vulkan has only %s, which is software",
                         driver->properties.deviceName);
    }
    TRY(read_limits(driver, error));
    TRY(choose_queue(driver, error));
    return create_device(driver, options, error);
}

void driver_close(VulkanDriver *driver) {
    if (driver->device != NULL) {
        driver->DestroyDevice(driver->device, NULL);
    }
}
