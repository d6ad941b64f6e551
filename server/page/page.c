#include "server/page/page.h"

#include <string.h>

#include "config/base/embed.h"
#include "config/base/memory.h"

EMBED(page_index, "server/page/index.html");
EMBED(page_style, "server/page/style.css");
EMBED(page_icon, "server/page/icon.svg");
EMBED(page_chat, "server/page/chat.js");
EMBED(page_code, "server/page/code.js");
EMBED(page_limits, "server/page/limits.js");
EMBED(page_live, "server/page/live.js");
EMBED(page_main, "server/page/main.js");
EMBED(page_markdown, "server/page/markdown.js");
EMBED(page_markdown_worker, "server/page/markdown_worker.js");
EMBED(page_models, "server/page/models.js");
EMBED(page_parts, "server/page/parts.js");
EMBED(page_plot, "server/page/plot.js");
EMBED(page_samples, "server/page/samples.js");
EMBED(page_usage, "server/page/usage.js");
// The Makefile says where the system has these.
EMBED(page_marked, MARKED);
EMBED(page_purify, DOMPURIFY);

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
    {"/page/chat.js", script, page_chat},
    {"/page/code.js", script, page_code},
    {"/page/limits.js", script, page_limits},
    {"/page/live.js", script, page_live},
    {"/page/main.js", script, page_main},
    {"/page/markdown.js", script, page_markdown},
    {"/page/markdown_worker.js", script, page_markdown_worker},
    {"/page/models.js", script, page_models},
    {"/page/parts.js", script, page_parts},
    {"/page/plot.js", script, page_plot},
    {"/page/samples.js", script, page_samples},
    {"/page/usage.js", script, page_usage},
    {"/page/marked.js", script, page_marked},
    {"/page/purify.js", script, page_purify},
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
