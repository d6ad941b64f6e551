#include "server/page/page.h"

#include <string.h>

#include "config/base/memory.h"

// The assembler reads the file, and a NUL is put after it.
#define EMBED(symbol, file)                                                                        \
    __asm__(".pushsection .rodata\n" #symbol ":\n"                                                 \
            ".incbin \"server/page/" file "\"\n"                                                   \
            ".byte 0\n"                                                                            \
            ".popsection");                                                                        \
    extern const char symbol[] __attribute__((visibility("hidden")))

EMBED(page_index, "index.html");
EMBED(page_style, "style.css");
EMBED(page_icon, "icon.svg");
EMBED(page_main, "main.js");
EMBED(page_chat, "chat.js");
EMBED(page_live, "live.js");
EMBED(page_parts, "parts.js");
EMBED(page_plot, "plot.js");
EMBED(page_samples, "samples.js");

typedef struct {
    const char *path;
    const char *type;
    const char *text;
} PageFile;

static const char script[] = "text/javascript; charset=utf-8";

static const PageFile files[] = {
    {"/", "text/html; charset=utf-8", page_index},
    {"/page/style.css", "text/css; charset=utf-8", page_style},
    {"/page/icon.svg", "image/svg+xml", page_icon},
    {"/page/main.js", script, page_main},
    {"/page/chat.js", script, page_chat},
    {"/page/live.js", script, page_live},
    {"/page/parts.js", script, page_parts},
    {"/page/plot.js", script, page_plot},
    {"/page/samples.js", script, page_samples},
};

static const PageFile *find_file(const char *path) {
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        if (strcmp(files[i].path, path) == 0) {
            return &files[i];
        }
    }
    return NULL;
}

bool page_has(const char *path) {
    return find_file(path) != NULL;
}

void page_respond(HttpExchange *exchange) {
    const PageFile *file = find_file(http_path(exchange));
    // A key is typed into it, so it may reach no other host, and no other page may frame it.
    http_add_header(exchange, "Content-Security-Policy",
                    "default-src 'self'; base-uri 'none'; form-action 'none'; "
                    "frame-ancestors 'none'; require-trusted-types-for 'script'");
    http_add_header(exchange, "X-Content-Type-Options", "nosniff");
    http_add_header(exchange, "Cache-Control", "no-cache");
    Bytes body = {0};
    bytes_append(&body, file->text, strlen(file->text));
    http_respond(exchange, 200, file->type, body);
}
