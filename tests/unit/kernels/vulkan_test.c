// What only the Vulkan backend has. The rest of this folder tests its operations.
#ifdef PAGODA_VULKAN

#include <glob.h>
#include <unistd.h>

#include "config/base/file.h"
#include "kernels/self_test.h"
#include "kernels/vulkan/vulkan.h"
#include "tests/unit/kernels/rig.h"

static VulkanDevice *open_vulkan(DeviceOptions options) {
    if (rig_device_kind() != DEVICE_VULKAN) {
        cr_skip_test("PAGODA_TEST_DEVICE is not vulkan");
    }
    Device *device = NULL;
    Error error = {0};
    cr_assert_eq(device_open(DEVICE_VULKAN, &options, &(Log){0}, &device, &error), STATUS_OK, "%s",
                 error.message);
    return (VulkanDevice *)device;
}

static void expect_failure(Status status, const Error *error, const char *words) {
    cr_expect(status != STATUS_OK && strstr(error->message, words) != NULL, "not '%s' but '%s'",
              words, error->message);
}

// These stand in for the driver's functions, which take no context.
static PFN_vkQueueSubmit real_submit;
static int submissions_left;

static VkResult submit_until_lost(VkQueue queue, uint32_t count, const VkSubmitInfo *infos,
                                  VkFence fence) {
    return submissions_left-- > 0 ? real_submit(queue, count, infos, fence) : VK_ERROR_DEVICE_LOST;
}

static void skip_dispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    (void)commands, (void)x, (void)y, (void)z;
}

Test(vulkan, the_self_test_tells_a_sound_driver_from_a_broken_one) {
    VulkanDevice *device = open_vulkan((DeviceOptions){0});
    Error error = {0};
    cr_expect_eq(self_test_results(&device->base, &error), STATUS_OK, "%s", error.message);
    device_release(&device->base);
    device = open_vulkan((DeviceOptions){0});
    device->driver.CmdDispatch = skip_dispatch;
    expect_failure(self_test_results(&device->base, &error), &error, "failed its self-test: ");
    device_release(&device->base);
}

// Among the submissions are those of a load, a prompt, a recording and a download.
Test(vulkan, a_device_that_is_lost_at_any_point_gives_an_error_and_takes_no_more_work) {
    for (int lost_at = 0; lost_at < 8; lost_at++) {
        VulkanDevice *device = open_vulkan((DeviceOptions){0});
        real_submit = device->driver.QueueSubmit;
        device->driver.QueueSubmit = submit_until_lost;
        submissions_left = lost_at;
        Error error = {0};
        expect_failure(self_test_results(&device->base, &error), &error, "the device was lost");
        device_release(&device->base);
        cr_expect_eq(submissions_left, -1);
    }
}

Test(vulkan, a_pool_may_pass_the_limit_of_a_buffer_and_nothing_else_may) {
    enum {
        ITEM = 3000,
        ITEMS = 11
    };
    VulkanDevice *device = open_vulkan((DeviceOptions){.pool_buffer_bytes = 4 * ITEM + 1});
    Instance *instance = instance_open(&device->base, FORMAT_F16);
    device_release(&device->base);
    View pool = {0};
    Error error = {0};
    cr_assert_eq(instance_reserve_pool(instance, ITEM, ITEMS, &pool.buffer, &error), STATUS_OK);
    cr_expect_eq(vulkan_heap_allocation(&device->heap, pool.buffer)->span_count, 3);
    char sent[ITEMS * ITEM];
    char got[ITEMS * ITEM];
    for (size_t i = 0; i < sizeof sent; i++) {
        sent[i] = (char)(i % 251);
    }
    instance_upload(instance, pool, sent, sizeof sent);
    instance_download(instance, (View){pool.buffer, 7}, got, sizeof got - 7);
    cr_expect_arr_eq(got, sent + 7, sizeof got - 7);
    expect_failure(instance_allocate(instance, device->driver.buffer_limit + 1, &pool, &error),
                   &error, "in one buffer");
    expect_failure(instance_prepare(instance, &(StepLimits){.adapters = 1}, &error), &error,
                   "no LoRA adapters");
    instance_close(instance);
}

// So its silence in the other tests means something.
Test(vulkan, the_validation_layer_finds_a_missing_barrier, .init = cr_redirect_stdout) {
    if (getenv("VK_LAYER_VALIDATE_SYNC") == NULL) {
        cr_skip_test("the validation layer is off");
    }
    VulkanDevice *device = open_vulkan((DeviceOptions){0});
    Instance *instance = instance_open(&device->base, FORMAT_F16);
    device_release(&device->base);
    char *memory = NULL;
    cr_assert_eq(instance_reserve(instance, 64, &memory, &(Error){0}), STATUS_OK);
    stream_move(&device->stream, memory + 16, memory, 16, false);
    stream_move(&device->stream, memory + 32, memory + 16, 16, true);
    instance_close(instance);
    fclose(stdout);
    char report[256] = {0};
    cr_assert_gt(fread(report, 1, sizeof report - 1, cr_get_redirected_stdout()), 0);
    cr_expect_not_null(strstr(report, "Validation Error: [ SYNC-HAZARD"), "%s", report);
}

// How many bytes of pipelines a new device finds. It then leaves its own.
static size_t cached_bytes(void) {
    VulkanDevice *device = open_vulkan((DeviceOptions){0});
    size_t bytes = device->stream.pipelines.saved_bytes;
    cr_expect_eq(self_test_results(&device->base, &(Error){0}), STATUS_OK);
    device_release(&device->base);
    return bytes;
}

Test(vulkan, pipelines_are_kept_for_the_next_start_unless_their_file_is_damaged) {
    device_release(&open_vulkan((DeviceOptions){0})->base);
    char folder[] = "/tmp/pagoda-pipelines-XXXXXX";
    setenv("XDG_CACHE_HOME", mkdtemp(folder), true);
    cr_expect_eq(cached_bytes(), 0);
    cr_expect_gt(cached_bytes(), 0);
    AUTO_FREE char *pattern = memory_format("%s/pagoda/pipelines/*", folder);
    glob_t files;
    cr_assert(glob(pattern, 0, NULL, &files) == 0 && files.gl_pathc == 1);
    char *path = files.gl_pathv[0];
    cr_assert_eq(truncate(path, file_size(path) - 1), 0);
    cr_expect_eq(cached_bytes(), 0);
    while (remove(path) == 0 && strcmp(path, folder) != 0) {
        *strrchr(path, '/') = '\0';
    }
    globfree(&files);
}

Test(vulkan, auto_passes_software_by_and_a_number_must_name_a_device) {
    device_release(&open_vulkan((DeviceOptions){0})->base);
    Device *device = NULL;
    Error error = {0};
    expect_failure(
        device_open(DEVICE_VULKAN, &(DeviceOptions){.index = 1000}, &(Log){0}, &device, &error),
        &error, "cannot use vulkan:1000: the last device is vulkan:");
    DeviceOptions options = {.threads = 1};
    cr_assert_eq(device_open(DEVICE_AUTO, &options, &(Log){0}, &device, &error), STATUS_OK);
    cr_expect(device->kind != DEVICE_VULKAN || !rig_tests_software());
    device_release(device);
}

#endif
