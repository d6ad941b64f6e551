#include "config/devices.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"

enum {
    MOST_DEVICE_INDEX = 1023,
    MOST_LAYERS = 4096,
};

// Parses each item between the commas of `text` into the next of `items`, of `size` bytes each.
static Status parse_list(const Option *item_option, const char *text, void *items, size_t size,
                         int32_t *count, Error *error) {
    for (*count = 0; *count < SETTINGS_MAX_DEVICES; text++) {
        text += strspn(text, " ");
        size_t length = strcspn(text, ",");
        size_t trimmed = length;
        while (trimmed > 0 && text[trimmed - 1] == ' ') {
            trimmed--;
        }
        char *word = memory_format("%.*s", (int)trimmed, text);
        Status status = item_option->parse(item_option, word, (char *)items + *count * size, error);
        free(word);
        TRY(status);
        ++*count;
        text += length;
        if (*text == '\0') {
            return STATUS_OK;
        }
    }
    return error_set(error, STATUS_INVALID, "a model is split over at most %d devices",
                     SETTINGS_MAX_DEVICES);
}

static Status parse_device(const Option *option, const char *text, void *field, Error *error) {
    DeviceChoice *device = field;
    *device = (DeviceChoice){DEVICE_AUTO, 0};
    const char *colon = strchr(text, ':');
    AUTO_FREE char *kind = memory_format("%.*s", (int)strcspn(text, ":"), text);
    Status status = option_parse_enum(option, kind, &device->kind, error);
    if (status == STATUS_OK && colon != NULL) {
        status = device->kind == DEVICE_CUDA || device->kind == DEVICE_VULKAN
                     ? option_parse_int32(&(Option){.most = MOST_DEVICE_INDEX}, colon + 1,
                                          &device->index, error)
                     : STATUS_INVALID;
    }
    if (status != STATUS_OK) {
        return error_set(error, status,
                         "must be auto, cpu, cuda, cuda:N, vulkan or vulkan:N, not '%s'", text);
    }
    return STATUS_OK;
}

Status devices_parse(const Option *option, const char *text, void *field, Error *error) {
    static const OptionChoice kinds[] = {{"auto", DEVICE_AUTO},
                                         {"cpu", DEVICE_CPU},
                                         {"cuda", DEVICE_CUDA},
                                         {"vulkan", DEVICE_VULKAN},
                                         {0}};
    (void)option;
    Settings *settings = field;
    TRY(parse_list(&(Option){.parse = parse_device, .choices = kinds}, text, settings->devices,
                   sizeof(DeviceChoice), &settings->device_count, error));
    for (int32_t i = 0; i < settings->device_count; i++) {
        if (settings->devices[i].kind == DEVICE_AUTO && settings->device_count > 1) {
            return error_set(error, STATUS_INVALID, "a list must name each device, and not auto");
        }
    }
    return STATUS_OK;
}

Status devices_parse_split(const Option *option, const char *text, void *field, Error *error) {
    (void)option;
    Settings *settings = field;
    Option layers = {.parse = option_parse_int32, .least = 1, .most = MOST_LAYERS};
    return parse_list(&layers, text, settings->layer_split, sizeof(int32_t),
                      &settings->layer_split_count, error);
}

Status devices_check(const Settings *settings, Error *error) {
    if (settings->layer_split_count > 0 && settings->layer_split_count != settings->device_count) {
        return error_set(error, STATUS_INVALID,
                         "--layer-split needs a number for each of --device's %d, and has %d",
                         settings->device_count, settings->layer_split_count);
    }
    return STATUS_OK;
}
