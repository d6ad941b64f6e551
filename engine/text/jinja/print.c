#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "engine/text/jinja/operations.h"

// About what one snprintf costs.
enum {
    FORMAT_STEPS = 10
};

// Python's repr() and JSON differ only in spelling, so one printer writes both.
typedef struct {
    Run *run;
    bool json;
    const JsonLayout *layout;
    int level;
    String text;
} Printer;

typedef struct {
    char text[40];
} PrintSpelling;

static void print_value(Printer *printer, Value value);

static void put(Printer *printer, const char *text) {
    jinja_append_text(printer->run, &printer->text, text);
}

// The fewest digits that read back as the same number.
static PrintSpelling spell_real(Run *run, double number) {
    PrintSpelling spelling;
    int decimals = -1;
    do {
        jinja_spend(run, FORMAT_STEPS);
        snprintf(spelling.text, sizeof spelling.text, "%.*e", ++decimals, number);
    } while (decimals + 1 < DBL_DECIMAL_DIG && strtod(spelling.text, NULL) != number);
    int exponent = (int)strtol(strchr(spelling.text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16) {
        decimals = decimals > exponent ? decimals - exponent : 1;
        snprintf(spelling.text, sizeof spelling.text, "%.*f", decimals, number);
    }
    return spelling;
}

static PrintSpelling spell_integer(Run *run, int64_t number) {
    PrintSpelling spelling;
    jinja_spend(run, FORMAT_STEPS);
    snprintf(spelling.text, sizeof spelling.text, "%" PRId64, number);
    return spelling;
}

static bool needs_escape(const Printer *printer, int32_t character, char quote) {
    if (character < 0x7F) {
        return character < ' ' || character == quote || character == '\\';
    }
    if (printer->json) {
        return printer->layout->ascii;
    }
    // The separators, the controls and the unassigned.
    utf8proc_category_t category = utf8proc_category(character);
    return category >= UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_CN;
}

static PrintSpelling spell_escape(bool json, uint32_t character) {
    static const char plain[] = "\"'\\\n\r\t\b\f";
    static const char letters[] = "\"'\\nrtbf"; // repr() lacks the last two.
    const char *found = character < 0x7F ? memchr(plain, (int)character, json ? 8 : 6) : NULL;
    PrintSpelling escape = {"\\"};
    if (found != NULL) {
        escape.text[1] = letters[found - plain];
    } else if (!json && character <= 0xFF) {
        snprintf(escape.text, sizeof escape.text, "\\x%02x", character);
    } else if (character <= 0xFFFF) {
        snprintf(escape.text, sizeof escape.text, "\\u%04x", character);
    } else if (json) {
        snprintf(escape.text, sizeof escape.text, "\\u%04x\\u%04x",
                 0xD800 + ((character - 0x10000) >> 10), 0xDC00 + (character & 0x3FF));
    } else {
        snprintf(escape.text, sizeof escape.text, "\\U%08x", character);
    }
    return escape;
}

static bool holds(String string, char byte) {
    return memchr(jinja_bytes(string).data, byte, string.length) != NULL;
}

static void print_string(Printer *printer, String string) {
    Run *run = printer->run;
    const char *quote = printer->json || (holds(string, '\'') && !holds(string, '"')) ? "\"" : "'";
    size_t copied = 0;
    put(printer, quote);
    for (size_t start = 0, end = 0; start < string.length; start = end) {
        int32_t character = jinja_next_character(string, &end);
        if (needs_escape(printer, character, quote[0])) {
            PrintSpelling escape = spell_escape(printer->json, (uint32_t)character);
            jinja_append(run, &printer->text, jinja_substring(run, string, copied, start));
            jinja_append(run, &printer->text,
                         jinja_borrow(slice_of(escape.text), jinja_untrusted_at(string, start)));
            copied = end;
        }
    }
    jinja_append(run, &printer->text, jinja_substring(run, string, copied, string.length));
    put(printer, quote);
}

static void break_line(Printer *printer) {
    if (printer->layout->indent != NULL) {
        put(printer, "\n");
        jinja_spend(printer->run, (size_t)printer->level);
        for (int level = 0; level < printer->level; level++) {
            jinja_append(printer->run, &printer->text, *printer->layout->indent);
        }
    }
}

static void begin_member(Printer *printer, size_t index) {
    if (index == 0) {
        printer->level++;
    } else {
        jinja_append(printer->run, &printer->text, printer->layout->comma);
    }
    break_line(printer);
}

static void end_members(Printer *printer, size_t count, const char *bracket) {
    if (count > 0) {
        printer->level--;
        break_line(printer);
    }
    put(printer, bracket);
}

static void print_list(Printer *printer, List list) {
    bool tuple = list.style == LIST_TUPLE && !printer->json;
    put(printer, tuple ? "(" : "[");
    for (size_t index = 0; index < list.count; index++) {
        begin_member(printer, index);
        print_value(printer, list.items[index]);
    }
    put(printer, tuple && list.count == 1 ? "," : "");
    end_members(printer, list.count, tuple ? ")" : "]");
}

static void print_dict(Printer *printer, const Dict *dict) {
    DictEntry *entries = dict->entries;
    if (printer->layout->sort_keys) {
        entries = jinja_allocate(printer->run, dict->count, sizeof *entries);
        memcpy(entries, dict->entries, dict->count * sizeof *entries);
        jinja_sort(printer->run, entries, dict->count, false);
    }
    put(printer, "{");
    for (size_t index = 0; index < dict->count; index++) {
        const char *quote = printer->json && entries[index].key.kind != VALUE_STRING ? "\"" : "";
        begin_member(printer, index);
        put(printer, quote);
        print_value(printer, entries[index].key);
        put(printer, quote);
        jinja_append(printer->run, &printer->text, printer->layout->colon);
        print_value(printer, entries[index].value);
    }
    end_members(printer, dict->count, "}");
}

static void print_value(Printer *printer, Value value) {
    static const char *const booleans[2][2] = {{"False", "True"}, {"false", "true"}};
    jinja_enter(printer->run);
    if (value.kind == VALUE_STRING) {
        print_string(printer, value.string);
    } else if (value.kind == VALUE_LIST) {
        print_list(printer, value.list);
    } else if (value.kind == VALUE_DICT) {
        print_dict(printer, value.dict);
    } else if (value.kind == VALUE_INTEGER) {
        put(printer, spell_integer(printer->run, value.integer).text);
    } else if (value.kind == VALUE_FLOAT) {
        put(printer, spell_real(printer->run, value.real).text);
    } else if (value.kind == VALUE_BOOLEAN) {
        put(printer, booleans[printer->json][value.integer]);
    } else if (value.kind == VALUE_NONE) {
        put(printer, printer->json ? "null" : "None");
    } else if (value.kind == VALUE_UNDEFINED && !printer->json) {
        put(printer, "Undefined");
    } else {
        jinja_expected(printer->run, "a value that can be written", value);
    }
    jinja_leave(printer->run);
}

String jinja_print(Run *run, Value value) {
    if (value.kind == VALUE_STRING) {
        return value.string;
    }
    JsonLayout layout = {.comma = jinja_word(", ").string, .colon = jinja_word(": ").string};
    Printer printer = {.run = run, .layout = &layout};
    if (value.kind != VALUE_UNDEFINED) {
        print_value(&printer, value);
    }
    return printer.text;
}

String jinja_print_json(Run *run, Value value, const JsonLayout *layout) {
    Printer printer = {.run = run, .json = true, .layout = layout};
    print_value(&printer, value);
    return printer.text;
}
