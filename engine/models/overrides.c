#include "engine/models/overrides.h"

#include <fnmatch.h>
#include <string.h>

#include "config/base/field.h"
#include "config/base/words.h"

// The name that the file has RoPE's settings under: transformers changed it, and reads either.
static const char *rope_section(const json_t *config) {
    bool is_older = json_object_size(json_object_get(config, "rope_scaling")) > 0 ||
                    field_get(config, "rope_parameters") == NULL;
    return is_older ? "rope_scaling" : "rope_parameters";
}

// A section with one for each type of layer takes a plain setting as that of full attention, as
// transformers does.
static json_t *settings_in(json_t *section) {
    json_t *full = field_get(section, "full_attention");
    return full != NULL ? full : section;
}

// The newer section also holds the base frequency and the like, which a new scaling must not lose.
static void override_rope(json_t *config, json_t *value) {
    const char *name = rope_section(config);
    json_t *section = json_object_get(config, name);
    if (!json_is_object(section) || !(json_is_object(value) || json_is_null(value))) {
        json_object_set(config, name, value);
        return;
    }
    if (field_get(value, "full_attention") == NULL &&
        field_get(value, "sliding_attention") == NULL) {
        section = settings_in(section);
    }
    // Its kind has two names as well.
    if (json_is_null(value) || field_get(value, "rope_type") != NULL ||
        field_get(value, "type") != NULL) {
        json_object_del(section, "rope_type");
        json_object_del(section, "type");
    }
    json_object_update_recursive(section, value);
}

// The section's own would win.
static void override_theta(json_t *config, json_t *value) {
    json_object_set(config, "rope_theta", value);
    json_object_update_existing_new(settings_in(json_object_get(config, rope_section(config))),
                                    json_pack("{sO}", "rope_theta", value));
}

void overrides_apply(json_t *config, const json_t *overrides) {
    json_t *text = field_get(config, "text_config");
    text = json_is_object(text) ? text : config; // A wrapper has no RoPE of its own.
    const char *name = NULL;
    json_t *given = NULL;
    json_object_foreach((json_t *)overrides, name, given) {
        json_t *own = json_object_get(config, name);
        json_t *value = json_deep_copy(given);
        if (fnmatch("!(quantization)_config", name, FNM_EXTMATCH) == 0 && json_is_object(own) &&
            json_is_object(value)) {
            overrides_apply(own, value);
        } else if (words_have("rope_scaling rope_parameters", slice_of(name))) {
            override_rope(text, value);
        } else if (strcmp(name, "rope_theta") == 0) {
            override_theta(text, value);
        } else {
            json_object_set(config, name, value);
        }
        json_decref(value);
    }
}
